import runpy
import sys

import tests.ptx_standin.installed  # noqa: F401

del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
