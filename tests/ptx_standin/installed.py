"""Importing this installs the CUDA stand-in, and makes this one Triton's driver."""

import os

os.environ["TRITON_INTERPRET"] = "0"

import tests.cuda_standin.installed  # noqa: F401
from tests.ptx_standin import driver

driver.install()
