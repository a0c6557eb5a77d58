"""Random runs of the step, compared with a float64 model of the contract after every action."""

import collections
import os

import pytest

from ampstep.gradients import compact_sums
from tests.oracle.machine import explore

pytestmark = pytest.mark.filterwarnings("ignore:grad and param do not obey the gradient layout contract")

LONG_ACTIONS = int(os.environ.get("ORACLE_ACTIONS", 11_000))  # For each of five modes and two engines.


@pytest.fixture(autouse=True)
def _auto_is_the_engine_under_test(request):
    if "engine" in request.fixturenames and request.getfixturevalue("engine") == "torch-fused":
        request.getfixturevalue("without_numba")
        request.getfixturevalue("without_triton")


@pytest.fixture(autouse=True)
def _small_tensors_have_compact_sums(monkeypatch):
    monkeypatch.setattr(compact_sums, "LARGE", 4)


def test_random_runs_agree_with_the_reference(mode, engine):
    counts = explore(mode, engine)
    assert counts[f"updates on {engine}"] >= 30, counts


@pytest.mark.cpu_only
@pytest.mark.full
@pytest.mark.parametrize("engine", ["torch-fused"])
def test_random_runs_without_numba(mode, engine):
    counts = explore(mode, engine)
    assert counts["updates on torch-fused"] >= 30, counts


@pytest.mark.long
def test_many_random_runs_agree_with_the_reference(mode, engine, capsys):
    counts = collections.Counter()
    while counts["actions"] < LONG_ACTIONS:
        counts += explore(mode, engine, runs=100, seed=f"{os.environ.get('ORACLE_SEED', '')} {counts['runs']}")
    with capsys.disabled():
        print(f"\n{mode}, {engine}:", ", ".join(f"{count} {what}" for what, count in counts.most_common()))
    assert counts[f"updates on {engine}"] >= 500, counts


@pytest.mark.long
@pytest.mark.cpu_only
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
def test_random_runs_in_the_triton_interpreter(mode):
    pytest.importorskip("triton")
    counts = explore(mode, "triton")
    assert counts["updates on triton"] >= 30, counts
