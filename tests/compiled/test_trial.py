"""A kernel that is wrong, or does not compile or launch, costs one warning and nothing else."""

import math
from functools import partial

import pytest
import torch
from torch.optim import SGD, AdamW

from ampstep import AmpStepError, ClipValue, Compact, OptimizerStep, UnsupportedError
from tests import ptx_standin
from tests.compiled.runs import Run
from tests.engines.formulas import FORMULAS, optimizer_for
from tests.engines.processes import python
from tests.support import Looking, assert_same, gradient, make_step, parameter, weights

if not ptx_standin.is_installed():
    pytest.skip("needs -p tests.ptx_standin", allow_module_level=True)

from ampstep.engines.triton import kernels, trial
from tests.ptx_standin import driver, faults
from tests.ptx_standin.memory import LiveTensors
from tests.ptx_standin.settings import settings

KERNELS = ["merge", "measure", "total", "decide", "apply"]
# For each kernel, an instruction and a wrong one that it could be.
WRONG = {
    "merge": (r"add\.rn\.f32", "sub.rn.f32", 0, False),  # Its variant that only copies has no addition.
    "measure": (r"mul\.rn\.f32", "add.rn.f32"),
    "total": (r"add\.rn\.f64", "sub.rn.f64"),
    "decide": (r"sqrt\.rn\.f64", "abs.f64"),
    "apply": (r"sqrt\.rn\.f32", "abs.f32"),
}
FAULTS = {
    "instruction": (lambda patch, kernel: faults.wrong_instruction(patch, kernel, *WRONG[kernel]), "are wrong"),
    "compiler": (faults.failing_compiler, "PTXASError: PTXAS error: ptxas fatal"),
    "launch": (faults.failing_launch, "too many resources"),
}


def only_warning(caplog):
    (record,) = [each for each in caplog.records if each.name == "ampstep"]
    assert record.levelname == "WARNING" and "AMPSTEP_ENGINE=torch-fused" in record.message
    return record.message


@pytest.mark.parametrize("storage", [None, Compact(24, 8)], ids=["default", "24-8"])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_run_goes_on_as_on_torch_fused(fault, kernel, storage, monkeypatch, caplog):
    options = {"accumulation_steps": 2, "storage": storage}
    expected = Run(engine="torch-fused", **options).train(3)
    plant, cause = FAULTS[fault]
    plant(monkeypatch, kernel)
    run = Run(**options)
    assert run.step.engine == "triton"
    assert_same(run.train(3).bits(), expected.bits())
    message = only_warning(caplog)
    assert f"kernel {kernel!r} failed its trial on cuda:0" in message and cause in message
    assert run.step.engine == "torch-fused" and cause in repr(run.step)


@pytest.mark.parametrize("bits", [16, 8])
def test_a_wrong_addition_is_found_before_it_touches_a_compact_sum(bits, monkeypatch, caplog):
    options = {"accumulation_steps": 2, "storage": f"24/8/{bits}", "sizes": (2**14, 5)}
    expected = Run(engine="torch-fused", **options).train(1)
    faults.wrong_instruction(monkeypatch, "add", r"add\.rn\.f32", "sub.rn.f32")
    assert_same(Run(**options).train(1).bits(), expected.bits())
    assert "kernel 'add' failed its trial" in only_warning(caplog)


@pytest.mark.parametrize("mode", ["fp32", "fp16"])
@pytest.mark.parametrize("kernel", ["measure", "apply"])
def test_the_results_after_a_failure_are_true(kernel, mode, monkeypatch):
    """torch-fused overwrites the gradients that it applies, so nothing may measure them again."""
    faults.failing_launch(monkeypatch, kernel)
    p = parameter([0.0, 0.0])
    step = make_step(SGD([p], lr=1.0), mode=mode, max_grad_norm=0.5)
    results = [step(gradient(p, [3, 4])) for _ in range(3)]
    assert [(each.grad_norm, each.clipped) for each in results] == [(5, True)] * 3 and step.engine == "torch-fused"
    assert p.tolist() == pytest.approx([-0.9, -1.2])


def test_the_first_compilation_leaves_the_signal_handlers(tmp_path):
    program = """
        import tests.ptx_standin.installed
        import signal, torch, ampstep
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append("heard"))
        p = torch.zeros(1, device="cuda", requires_grad=True)
        step = ampstep.OptimizerStep(torch.optim.SGD([p]))
        step(p.sum())
        signal.raise_signal(signal.SIGUSR1)
        print(step.engine, *heard)
    """
    # With TRITON_DEBUG, a check for integer overflow would be an instruction that the stand-in refuses.
    assert python("-c", program, TRITON_CACHE_DIR=tmp_path, TRITON_DEBUG=1).split() == ["triton", "heard"]


SUBTLE = {
    "flushed subnormals": ("apply", r"sqrt\.rn\.f32", "sqrt.rn.ftz.f32", None),
    "only the loop over whole blocks": ("apply", r"div\.rn\.f32", "mul.rn.f32", None, 1),
    "stores beyond the end": ("apply", r"@%p\d+ (st\.global)", r"\1", None),
    "loads beyond the end": ("measure", r"@%p\d+ (ld\.global)", r"\1", None),
    "other noise": ("apply", "2146121005", "2146121007", Compact(32, 16)),
    "scales of too few lanes": ("apply", r"redux\.sync\.max", "redux.sync.min", Compact(24, 8)),
    "a skip that is ignored": ("decide", "0d7FF0000000000000;", "0d7FF8000000000000;", None),
}


@pytest.mark.every_case
@pytest.mark.parametrize("fault", SUBTLE)
def test_the_trial_finds(fault, monkeypatch, caplog):
    kernel, pattern, replacement, storage, *count = SUBTLE[fault]
    # A GPU lets a kernel run past its tensor, so the guard values have to find that.
    monkeypatch.setattr(LiveTensors, "hold", lambda _, addresses, *rest: addresses > 0)
    monkeypatch.setattr(settings, "race_blocks", 0)
    faults.wrong_instruction(monkeypatch, kernel, pattern, replacement, *count)
    assert Run(storage=storage).train(1).step.engine == "torch-fused"
    message = only_warning(caplog)
    assert repr(kernel) in message and ("are wrong" in message or "wrote outside" in message)


@pytest.mark.parametrize("storage", [None, Compact(32, 32), Compact(16, 16), Compact(24, 8)], ids=str)
@pytest.mark.parametrize("formula", FORMULAS, ids=lambda formula: formula.name)
def test_every_rule_passes(formula, storage, mode, caplog):
    run = Run(mode, partial(optimizer_for, formula), sizes=[5], storage=storage).train(1)
    assert run.step.engine == "triton" and not any("trial" in each for each in caplog.messages)


def test_a_kernel_that_a_later_window_needs_fails_without_loss(monkeypatch, caplog):
    """A short window's lone gradient is 16-bit, which is another build."""
    p = parameter([1.0], "bf16-master")
    step = OptimizerStep(SGD([p], lr=2.0**-12, momentum=0.5), accumulation_steps=None)
    for _ in range(2):
        step(gradient(p, 1))
    assert step.flush().updated and step.engine == "triton"
    ptx = driver.Launcher.ptx
    monkeypatch.setattr(driver.Launcher, "ptx", lambda self: ptx(self) if self.name != "apply" else "")
    faults.forget_trials()
    step(gradient(p, 1))
    assert step.flush().updated and step.engine == "torch-fused"
    assert weights(step)[0].item() == 1 - 2.5 * 2.0**-12 and only_warning(caplog)


def test_the_first_optimizer_is_updated_once_if_the_seconds_kernel_fails(monkeypatch):
    faults.wrong_instruction(monkeypatch, "apply", r"sqrt\.rn\.f32|\Z", lambda found: found[0] and "abs.f32")
    p, q = parameter([1.0]), parameter([1.0, -math.inf])
    step = OptimizerStep([SGD([p], lr=0.25), AdamW([q], lr=0.25, weight_decay=1.0)])
    assert step(gradient(p, 1) + q[0]).updated and step.engine == "torch-fused"
    assert p.item() == 0.75 and q.tolist() == [pytest.approx(0.5), -math.inf]


@pytest.mark.parametrize("kernel", ["merge", "apply"])
def test_the_named_engine_is_refused_and_changes_nothing(kernel, monkeypatch):
    faults.failing_launch(monkeypatch, kernel)
    run = Run(engine="triton", accumulation_steps=2)
    before = run.bits()
    with pytest.raises(UnsupportedError, match="engine='triton' cannot serve: .*too many resources.*engine='auto'"):
        run.train(1)
    assert_same(run.bits(), before)


def test_a_fault_that_ends_the_process_names_the_variable(monkeypatch):
    faults.failing_launch(monkeypatch, "apply", is_fatal=True)
    with pytest.raises(AmpStepError, match="cannot use its GPU any more.*illegal memory.*AMPSTEP_ENGINE=torch-fused"):
        Run().train(1)


def test_a_fault_after_the_trial_names_it_too(monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: misaligned address")

    run = Run().train(1)
    monkeypatch.setattr(driver.Launcher, "__call__", fail)
    with pytest.raises(RuntimeError, match="misaligned address") as caught:
        run.train(1)
    assert "AMPSTEP_ENGINE=torch-fused" in caught.value.__notes__[-1]


def test_an_earlier_error_on_the_device_is_not_laid_to_the_kernels(monkeypatch):
    def fail(_):
        raise RuntimeError("device-side assert triggered")

    faults.forget_trials()
    monkeypatch.setattr(torch.cuda.Stream, "synchronize", fail)
    with pytest.raises(RuntimeError, match="^device-side assert triggered$"):
        Run().train(1)


def test_running_out_of_memory_does_not_cost_the_engine(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    faults.forget_trials()
    run = Run()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(driver.Launcher, "__call__", fail)
        run.train(1)
    assert run.train(1).step.engine == "triton"


@pytest.mark.parametrize(
    "options",
    [{"max_grad_norm": 1.0}, {"accumulation_steps": 2, "clip": ClipValue(1.0), "hooks": [Looking()]}],
    ids=["norm", "accumulation"],
)
def test_each_build_is_tried_before_its_first_use_and_no_other_is(options, monkeypatch):
    launched = {True: set(), False: set()}
    call, check = driver.Launcher.__call__, trial.require
    is_trial = False

    def launch(launcher, *arguments):
        assert is_trial or launcher in launched[True]
        launched[is_trial].add(launcher)
        call(launcher, *arguments)

    def require(*arguments):
        nonlocal is_trial
        is_trial = True
        faults.forget_trials()
        check(*arguments)
        is_trial = False

    monkeypatch.setattr(driver.Launcher, "__call__", launch)
    monkeypatch.setattr("ampstep.engines.triton.trial.require", require)
    assert Run(**options).train(2).step.engine == "triton"
    assert launched[True] == launched[False] and len(launched[True]) >= 4


def test_a_default_run_compiles_four_kernels_and_other_options_none(monkeypatch):
    for name in KERNELS:
        function = getattr(kernels, name)
        monkeypatch.setattr(function, "device_caches", type(function.device_caches)(function.create_binder))
    faults.forget_trials()
    driver.compilations.clear()
    Run(max_grad_norm=1.0).train(2)
    Run(make_optimizer=partial(AdamW, lr=0.5, maximize=True), sizes=[16] * 16).train(2)
    assert [each.kernel for each in driver.compilations] == ["measure", "total", "decide", "apply"]


@pytest.mark.parametrize("setting", ["bf16 by default", "flushing", "inference mode", "autocast"])
def test_the_trial_passes_under_the_users_settings_and_leaves_the_generators(setting, request, caplog):
    faults.forget_trials()
    run = Run(storage=Compact(24, 8), accumulation_steps=2)
    losses, state = [run.loss() for _ in range(2)], torch.get_rng_state()
    request.addfinalizer(lambda: (torch.set_default_dtype(torch.float32), torch.set_flush_denormal(False)))
    torch.set_default_dtype(torch.bfloat16 if setting == "bf16 by default" else torch.float32)
    torch.set_flush_denormal(setting == "flushing")
    with torch.inference_mode(setting == "inference mode"), torch.autocast("cuda", enabled=setting == "autocast"):
        results = [run.step(loss) for loss in losses]
    assert results[-1].updated and run.step.engine == "triton" and not caplog.records
    assert torch.equal(torch.get_rng_state(), state)
