import pytest

from tests import cuda_standin
from tests.integrations.support import fresh_frameworks

# On the stand-in, Trainer is tested under FSDP2, in tests/distributed/test_frameworks_with_fsdp.py.
collect_ignore_glob = ["test_trainer*.py"] if cuda_standin.is_installed() else []


@pytest.fixture(autouse=True)
def _fresh_frameworks():
    with fresh_frameworks():
        yield
