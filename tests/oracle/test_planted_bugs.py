"""The oracle must find each planted bug within the runs that it makes by default."""

import pytest

from tests.oracle.machine import explore
from tests.oracle.planted_bugs import BUGS
from tests.support import MODES

pytestmark = [
    pytest.mark.full,
    pytest.mark.cpu_only,
    pytest.mark.filterwarnings("ignore:grad and param do not obey the gradient layout contract"),
]


@pytest.mark.parametrize("name", BUGS)
def test_the_oracle_finds(name, monkeypatch):
    plant, likeliest_mode, engine = BUGS[name]
    pytest.importorskip(engine)
    plant(monkeypatch)
    with pytest.raises(AssertionError) as failure:
        for mode in sorted(MODES, key=lambda mode: mode != likeliest_mode):
            explore(mode, engine, shrink=False)
    # A comparison must have failed, not an assertion inside the package.
    assert failure.traceback[-1].path.name in ("comparison.py", "run.py")
    print(f"{name}, in {mode}: {failure.value}")
