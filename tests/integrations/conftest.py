import pytest

from tests.integrations.support import fresh_frameworks


@pytest.fixture(autouse=True)
def _fresh_frameworks():
    with fresh_frameworks():
        yield
