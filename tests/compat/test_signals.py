"""Real signals, sent to the test's own process or to a child of it."""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path

import pytest
import torch
from torch.optim import LBFGS, SGD

import ampstep
from ampstep.compat import signals
from ampstep.compat.signals import Uninterrupted
from ampstep.gradients.accumulator import LARGE
from tests.checkpoint.runs import Run
from tests.support import assert_same, gradient, make_step, parameter

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
NAMES = ["SIGINT", "SIGTERM", "SIGUSR1"]


@pytest.fixture(autouse=True)
def handlers():
    """A shell starts background jobs with SIGINT ignored."""
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals need the main thread")
    before = {name: signal.getsignal(getattr(signal, name)) for name in NAMES}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for name, handler in before.items():
        signal.signal(getattr(signal, name), handler)


class CtrlC:
    """Sends SIGINT at the n-th place in the package where Python looks for signals: calls, and returns from C."""

    def __init__(self, place):
        self.left, self.sent = place, False

    def __enter__(self):
        sys.setprofile(self.watch)

    def __exit__(self, kind, *_):
        sys.setprofile(None)
        assert (kind is KeyboardInterrupt) == self.sent, "the interrupt was lost"
        return kind is KeyboardInterrupt

    def watch(self, frame, event, argument):
        code = frame.f_code
        if event not in ("call", "c_return") or not code.co_filename.startswith(ampstep.__path__[0]):
            return
        # Python ignores what is raised in these as they are cleaned up.
        if code.co_name not in ("__del__", "<genexpr>"):
            self.left -= 1
            if self.left == -1:
                self.sent = True
                signal.raise_signal(signal.SIGINT)


def check_every_place(build, last, stride):
    """After Ctrl-C, micro-batch `last` has not begun, or its window is gone, or all of it has happened."""
    run = build()
    start = last + 1 - run.step.accumulation_steps
    dropped = run.train(0, start).observed()
    saved = run.train(start, last).save()
    untouched, complete = run.observed(), run.train(last, last + 1).observed()
    seen = set()
    for place in count(0, stride):
        run.load(saved)
        loss, ctrl_c = run.loss(last), CtrlC(place)
        with ctrl_c:
            run.step(loss, weight=(2, 5, 3, 1)[last % 4])
        found = run.observed()
        outcome = next(
            i for i, each in enumerate((dropped, untouched, complete)) if each["counters"] == found["counters"]
        )
        assert_same(found, (dropped, untouched, complete)[outcome], f"place {place}")
        assert all(p.grad is None for p in run.model.parameters())
        if not ctrl_c.sent:
            break
        seen.add(outcome)
    assert {0, 2} <= seen
    assert run.train(last + 1, last + 4).step.updates > complete["counters"][0]


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.parametrize("faults", [{}, {4: "gradient"}], ids=["update", "skip"])
def test_ctrl_c_anywhere_is_all_or_nothing(mode, engine, faults, stride):
    check_every_place(lambda: Run(mode, engine, faults=faults), 5, stride)


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.full
def test_ctrl_c_anywhere_in_a_reevaluating_update(stride):
    class ClosureRun(Run):
        def loss(self, index):
            return lambda: Run.loss(self, index)

    def lbfgs(model):
        return LBFGS(model.parameters(), lr=0.3, max_iter=2)

    check_every_place(lambda: ClosureRun("bf16-master", optimizer=lbfgs, accumulation_steps=1, clip=None), 1, stride)


@pytest.mark.parametrize("custom", [False, True], ids=["step", "custom_backward"])
def test_ctrl_c_anywhere_leaves_no_hook_that_takes_later_gradients(custom):
    def own_backward(scale):
        (scale * weight.sum()).backward()
        return 0.0

    for place in count():
        weight = parameter(torch.zeros(LARGE), "bf16-master")
        step = make_step(SGD([weight], lr=1.0), mode="bf16-master", engine="torch", accumulation_steps=3)
        step(weight.sum())
        ctrl_c = CtrlC(place)
        with ctrl_c:
            step.custom_backward(own_backward) if custom else step(weight.sum())
        step.discard()
        for _ in range(2):
            weight.sum().backward()
        assert weight.grad is not None and weight.grad.unique().tolist() == [2], f"place {place}"
        weight.grad = None
        if not ctrl_c.sent:
            break


@pytest.mark.parametrize("name", NAMES)
def test_a_handler_that_saves_sees_the_whole_update(mode, name):
    run, saved = Run(mode).train(0, 5), []
    signal.signal(getattr(signal, name), lambda *_: saved.append(run.save()))
    with run.optimizer.register_step_pre_hook(lambda *_: os.kill(os.getpid(), getattr(signal, name))):
        run.train(5, 6)
    assert len(saved) == 1
    assert_same(Run(mode, seed=1).load(saved[0]).train(6, 12).observed(), Run(mode).train(0, 12).observed())


@pytest.mark.cpu_only
@pytest.mark.full
def test_signals_from_another_process_never_split_an_update(engine):
    """Each update takes 1 from every element, so all of them must equal minus the count."""
    program = f"""
import signal, torch, ampstep
armed = False
def interrupt(*_):
    global armed
    if armed:
        armed = False
        raise KeyboardInterrupt
signal.signal(signal.SIGINT, interrupt)
ps = [torch.nn.Parameter(torch.zeros(20_000, dtype=torch.bfloat16)) for _ in range(20)]
step = ampstep.OptimizerStep(torch.optim.SGD(ps, lr=1), engine={engine!r})
step(sum(p.sum() for p in ps))
for _ in range(40):
    try:
        armed = True
        print("ready", flush=True)
        while True:
            step(sum(p.sum() for p in ps))
    except KeyboardInterrupt:
        torch.set_grad_enabled(True)
        assert all((master == -step.updates).all() for _, master in step.named_parameters())
        assert all((p == torch.tensor(-step.updates).bfloat16()).all() for p in ps)
"""
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE) as child:
        limit = threading.Timer(600, child.kill)
        limit.start()
        for index, _ in enumerate(child.stdout):
            threading.Event().wait(0.005 + 0.0007 * index)
            child.send_signal(signal.SIGINT)
        limit.cancel()
    assert child.returncode == 0 and index == 39


def test_an_insistent_ctrl_c_breaks_in_and_says_so(monkeypatch):
    def hang(*_):
        signal.raise_signal(signal.SIGINT)
        now[0] += 2
        signal.raise_signal(signal.SIGINT)

    now, p = [0.0], parameter([0.0])
    monkeypatch.setattr(signals, "monotonic", lambda: now[0])
    optimizer = SGD([p], lr=1)
    optimizer.register_step_pre_hook(hang)
    with pytest.raises(KeyboardInterrupt) as raised:
        make_step(optimizer, mode="fp32")(gradient(p, 1))
    assert "partial" in raised.value.__notes__[0] and p.item() == 0


def test_a_quick_repeat_waits_too_and_is_delivered_once(monkeypatch):
    monkeypatch.setattr(signals, "monotonic", lambda: 0.0)
    events = []
    signal.signal(signal.SIGTERM, lambda *_: events.append("signal"))
    with Uninterrupted():
        signal.raise_signal(signal.SIGTERM)
        with Uninterrupted():
            signal.raise_signal(signal.SIGTERM)
        events.append("done")
    assert events == ["done", "signal"]


def test_a_handler_that_raises_does_not_swallow_another_signal():
    events = []
    signal.signal(signal.SIGUSR1, lambda *_: events.append("signal"))
    with pytest.raises(KeyboardInterrupt), Uninterrupted():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGUSR1)
    assert events == ["signal"]


def test_handlers_are_as_the_user_left_them():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, print)
    with Uninterrupted():
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_IGN
        signal.signal(signal.SIGUSR1, max)
    assert [signal.getsignal(getattr(signal, n)) for n in NAMES] == [signal.default_int_handler, signal.SIG_IGN, max]


@pytest.mark.parametrize("when", ["during the update", "after it"])
@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_faulthandler_still_dumps_the_stack(name, chain, when, tmp_path):
    number, p, calls = getattr(signal, name), parameter([0.0]), []
    optimizer = SGD([p], lr=1)
    if when == "during the update":
        optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(number))
    signal.signal(number, lambda *_: calls.append(p.item()))
    with open(tmp_path / "dump", "w") as file:
        faulthandler.register(number, file, all_threads=False, chain=chain)
        try:
            make_step(optimizer, mode="fp32")(gradient(p, 1))
            if when == "after it":
                signal.raise_signal(number)
        finally:
            faulthandler.unregister(number)
    assert "test_faulthandler_still_dumps_the_stack" in (tmp_path / "dump").read_text()
    assert calls == ([-1] if chain else [])


def test_a_handler_that_user_code_kept_and_put_back_still_works():
    with Uninterrupted():
        kept = signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGINT, kept)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    with Uninterrupted():
        pass
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_inside_a_block_can_be_interrupted():
    with Uninterrupted():
        if (child := os.fork()) == 0:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                os._exit(0)
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_step_works_on_another_thread():
    p = parameter([0.0])
    thread = threading.Thread(target=make_step(SGD([p], lr=1), mode="fp32"), args=[gradient(p, 1)])
    thread.start()
    thread.join()
    assert torch.equal(p, -torch.ones(1))
