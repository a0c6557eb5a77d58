"""What each engine is put through, in each mode. A scenario raises if something is wrong."""

import gc
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

from ampstep import Compact, UnsupportedError
from ampstep.check.trial import MakeOptimizer, Setup, Slopes, Trial, require
from ampstep.engines.torch_fused.blocks import CAPACITY
from ampstep.tensors.offload import check_device

_SHAPES = [(33, 7), (129,), (4, 4)]

# fp32 holds these betas exactly. With the usual ones, its rounding of them would set the tolerance.
_adamw = partial(AdamW, lr=0.05, betas=(0.75, 0.875), eps=1e-3, weight_decay=0.25)
_OTHER_OPTIMIZERS: list[MakeOptimizer] = [
    partial(Adam, lr=0.05, betas=(0.75, 0.875), eps=1e-3, weight_decay=0.25, amsgrad=True, maximize=True),
    partial(SGD, lr=0.05, momentum=0.75, nesterov=True, weight_decay=0.25),
    partial(Adagrad, lr=0.05, lr_decay=0.25, eps=1e-3),
    partial(RMSprop, lr=0.01, alpha=0.875, eps=1e-3, momentum=0.5),
]


def _weights(setup: Setup, shapes: Sequence[tuple[int, ...]] = _SHAPES) -> list[Tensor]:
    return [(torch.rand(shape, device=setup.device) + 1).to(setup.dtype) for shape in shapes]


def _started(setup: Setup) -> Trial:
    """A trial that is past its first update. The host decides that one, and a GPU decides the later ones."""
    trial = Trial(setup, _weights(setup), _adamw)
    trial.update()
    return trial


def sizes_and_alignments(setup: Setup) -> None:
    sizes = [1, 3, 1023, 1024, 1025, 8191, 70_001]
    (flat,) = _weights(setup, [(sum(sizes) + 1,)])
    scalar, empty, image, matrix, norm = _weights(setup, [(), (0,), (3, 5, 2, 7), (17, 9), (11,)])
    others = [scalar, empty, image.contiguous(memory_format=torch.channels_last), matrix.t(), norm.float()]
    trial = Trial(setup, [*flat[1:].split_with_sizes(sizes), *others], _adamw)
    for weights in ([1], [1], [1, 1], [1, 1]):
        trial.update(weights)


def a_long_tensor(setup: Setup) -> None:
    """Updates a tensor that is longer than the blocks and chunks of any engine."""
    trial = Trial(setup, _weights(setup, [(CAPACITY.get(setup.device.type, CAPACITY["cpu"]) + 77,), (5,)]), _adamw)
    for _ in range(2):
        trial.update()


def other_optimizers(setup: Setup) -> None:
    for make_optimizer in _OTHER_OPTIMIZERS:
        try:
            trial = Trial(setup, _weights(setup), make_optimizer)
        except UnsupportedError:  # The engine has no kernel for this one.
            continue
        for size in (1.0, 1.0, 2.0**-6):  # The last size is too small to be clipped.
            trial.update(size=size)


def accumulation(setup: Setup) -> None:
    trial = _started(setup)
    for weights in ([1, 4, 2], [8, 0, 1], [2] * 5):
        trial.update(weights, size=2.0**-6)


def skips(setup: Setup) -> None:
    trial = Trial(setup, _weights(setup), _adamw)
    for poison in (math.inf, math.inf, math.nan):  # The first skip comes before the optimizer has any state.
        # Only the gradient is poisoned and the loss stays finite, as in an overflow.
        with trial.parameters[1].register_hook(partial(_poisoned, poison)):
            result = trial.skip(trial.model(*trial.draw()))
        require(result.nonfinite_parameters == ("weights.1",), f"the skip blames {result.nonfinite_parameters}")
        trial.update()
    trial.skip(trial.model(*trial.draw()) + math.inf)
    trial.update()


def _poisoned(poison: float, gradient: Tensor) -> Tensor:
    gradient = gradient.clone()
    gradient[-1] = poison
    return gradient


def edited_weights(setup: Setup) -> None:
    trial = _started(setup)
    for value in (0.5, 3.0):
        trial.parameters[0].data[2] = trial.exact[0].data[2] = value
        trial.update()


def resume(setup: Setup) -> None:
    straight, file = _started(setup), io.BytesIO()
    straight.update([1, 2])
    straight.feed(straight.draw(), 2)
    torch.save((straight.model.state_dict(), straight.step.state_dict()), file)
    resumed = Trial(setup, _weights(setup), _adamw)
    model_state, step_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.model.load_state_dict(model_state)
    resumed.step.load_state_dict(step_state)
    for _ in range(2):
        slopes = straight.draw()
        for trial in (straight, resumed):
            trial.step(trial.model(*slopes))
            trial.step.flush()
    require(all(map(torch.equal, straight.bits(), resumed.bits())), "the resumed run differs from the one that went on")


def compact_storage(setup: Setup) -> None:
    storages = {"bf16-master": [(32, 32), (32, 16), (16, 16), (24, 8)], "fp16-master": [(32, 16)], "fp32": [(32, 8)]}
    for bits in storages.get(setup.mode, ()):
        compact = replace(setup, storage=Compact(*bits))
        trial = Trial(compact, _weights(compact, [*_SHAPES, (150_001,)]), _adamw)
        for _ in range(3):
            trial.update()
        trial.skip(trial.model(*trial.draw()) + math.inf)
        if bits[1] == 8:
            resume(compact)


def paired_moments(setup: Setup) -> None:
    """With a steady gradient, Adam moves each weight by its rate at every update."""
    model = Slopes([each * 0 for each in _weights(setup, [(150_001,)])])
    step = replace(setup, storage=Compact(32, 4)).step(Adam(model.parameters(), lr=1e-3), model, 1e9)
    slopes = torch.randint_like(model.weights[0], 16, 64).float() / 64
    for _ in range(8):
        step(model(slopes))
        require(step.flush().updated, "a finite window was skipped")
    with step.fp32_weights():
        pace = float(model.weights[0].detach().mean()) / -8e-3
    require(0.85 < pace < 1.15, f"with 4-bit moments the weights moved at {pace:.2f} of Adam's pace")


def compact_gradients(setup: Setup) -> None:
    """With SGD at a rate of 1 and from weights of 0, the masters show the gradient that the step has used."""
    for bits, rounding in ((16, 2.0**-7), (8, 2.0**-5)):
        model = Slopes([each * 0 for each in _weights(setup, [(150_001,), (5,)])])
        step = replace(setup, storage=Compact(32, 32, bits)).step(SGD(model.parameters(), lr=1.0), model, 1e9)
        slopes = [[torch.randint_like(each, 1, 64).float() / 64 for each in model.weights] for _ in range(3)]
        for weight, each in zip((1, 2, 1), slopes, strict=True):
            step(model(*each), weight=weight)
        require(step.flush().updated, "a finite window was skipped")
        with step.fp32_weights():
            errors = model.weights[0].detach() + (slopes[0][0] + 2 * slopes[1][0] + slopes[2][0]) / 4
        error, bias = float(errors.abs().max()), abs(float(errors.mean()))
        require(error <= 2 * rounding, f"a sum of gradients in {bits} bits is off by {error:.1e}")
        require(bias <= rounding / 100, f"a sum of gradients in {bits} bits is biased by {bias:.1e}")
        with model.weights[0].register_hook(partial(_poisoned, math.inf)):
            step(model(*slopes[0]))
        require(step.flush().skipped, f"an infinity was lost in a sum of {bits} bits")


def offload(setup: Setup) -> None:
    """Trains with and without offload, which must give the same bits."""
    if why_no_offload(setup.device):
        return
    weights, ends = _weights(setup, [*_SHAPES, (150_001,)]), []
    for where in (None, "all"):
        storage = Compact(24, 8, 8) if setup.mode == "bf16-master" else None
        trial = Trial(replace(setup, storage=storage, offload=where), [each.clone() for each in weights], _adamw)
        torch.manual_seed(0)
        for _ in range(2):
            trial.feed(trial.draw())
            trial.feed(trial.draw())
            require(trial.step.flush().updated, "a finite window was skipped")
        ends.append(trial.bits())
    require(all(map(torch.equal, *ends)), "offload has changed the result")


def why_no_offload(device: torch.device) -> str | None:
    try:
        check_device(device)
    except UnsupportedError as error:
        return str(error).removesuffix(".")
    return None


def a_side_stream(setup: Setup) -> None:
    """Trains on a stream that is kept busy, so that work queued on any other stream would run too early and show."""
    trial, busy = _started(setup), torch.ones(1024, 1024, device=setup.device)
    for _ in range(2):
        torch.cuda.synchronize(setup.device)
        with torch.cuda.stream(torch.cuda.Stream(setup.device)):
            slopes = trial.draw()
            for _ in range(4):
                busy @ busy
            trial.feed(slopes)
            trial.update([2])
    torch.cuda.synchronize(setup.device)


def a_graphed_model(setup: Setup) -> None:
    """Trains a model under CUDA graphs, where each backward pass writes its gradients into the same memory."""
    trial = Trial(setup, _weights(setup), _adamw)
    gc.collect()  # An earlier graph that was freed during the capture would spoil it.
    with torch.cuda.device(setup.device):
        torch.cuda.make_graphed_callables(trial.model, tuple(trial.draw()))
        for weights in ([1, 1], [1], [1], [4, 1, 2]):
            trial.update(weights, size=2.0**-6)


def scenarios_for(device: torch.device) -> list[Callable[[Setup], None]]:
    everywhere = [sizes_and_alignments, a_long_tensor, other_optimizers, accumulation, skips, edited_weights, resume]
    compact = [compact_storage, paired_moments, compact_gradients]
    return [*everywhere, *compact, *([offload, a_side_stream, a_graphed_model] if device.type == "cuda" else [])]
