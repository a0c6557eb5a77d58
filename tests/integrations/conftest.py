import pytest

from tests import cuda_standin
from tests.integrations.support import fresh_frameworks

# Importing Trainer asks for a GPU's properties, which the stand-in lacks.
collect_ignore_glob = ["test_trainer*.py"] if cuda_standin.is_installed() else []


@pytest.fixture(autouse=True)
def _fresh_frameworks():
    with fresh_frameworks():
        yield
