"""A trial on tiny tensors of whether an optimizer gives the same update in batches as in one `step()`.

It guards against a release or an option of another package that the tests have not seen. It cannot prove an unknown
class right, since that may begin to couple its parameters only after many updates.
"""

import copy
import warnings
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampstep.compat import torch_internals
from ampstep.compat.inference import outside_inference_mode
from ampstep.engines.torch.groups import in_parts
from ampstep.weights.state_probe import trial_devices

_SHAPES = (4, 6), (6, 4), (6,)
# The gradients of each update have another size, so that a limit on their norm is passed in some and not in others.
_SIZES = 30.0, 0.01, 1.0


@outside_inference_mode
def why_not_in_batches(optimizer: Optimizer) -> str | None:
    """Why the optimizer, with the options that it has now, has failed the trial. It is left as it was."""
    why = None
    for device in trial_devices(optimizer):
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                whole, batched = _run(optimizer, device, in_batches=False), _run(optimizer, device, in_batches=True)
        except Exception as error:
            why = f"a trial on tiny tensors on {device} raised {type(error).__name__}: {error}"
            continue
        is_same = all(map(torch.equal, whole, batched))
        return (
            None if is_same else "in a trial, it updated a parameter differently when it was not given the others too"
        )
    return why


def _run(optimizer: Optimizer, device: torch.device, in_batches: bool) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    trial = _without_parameters(optimizer)
    for group, real in zip(trial.param_groups, optimizer.param_groups, strict=True):
        has_vectors = any(each.ndim < 2 for each in real["params"])
        group["params"] = [nn.Parameter(drawn(shape)) for shape in _SHAPES if has_vectors or len(shape) > 1]
    members = [group["params"] for group in trial.param_groups]
    weights = [weight for each in members for weight in each]
    # A batch has one place of every group, so that the trial's steps do not grow with the number of groups.
    batches = [[each[place : place + 1] for each in members] for place in range(len(_SHAPES))]
    for size in _SIZES:
        gradients = {weight: drawn(weight.shape) * size for weight in weights}
        with in_parts(trial) as show:
            for batch in batches if in_batches else [members]:
                show(batch)
                _step(trial, {weight: gradients[weight] for each in batch for weight in each}, in_batches)
    return [weight.detach() for weight in weights]


def _step(trial: Optimizer, gradients: dict[Tensor, Tensor], reuses_memory: bool) -> None:
    for weight, gradient in gradients.items():
        weight.grad = gradient
    torch_internals.step_without_hooks(trial)
    for weight, gradient in gradients.items():
        weight.grad = None
        if reuses_memory:  # The next batch overwrites the scratch, so the optimizer must have kept no view of it.
            scratch, weight.data = weight.data, weight.data.clone()
            scratch.fill_(torch.nan)
            gradient.fill_(torch.nan)


def _without_parameters(optimizer: Optimizer) -> Optimizer:
    """A copy that has no state. Not all options are in the groups, so the constructor could not make it."""
    trial = object.__new__(type(optimizer))
    vars(trial).update(vars(optimizer), state=defaultdict(dict), param_groups=[])
    for group in optimizer.param_groups:
        options = {name: value for name, value in group.items() if name not in ("params", "param_names")}
        options = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in options.items()}
        # A warm-up may start at a rate of 0, with which any optimizer would pass.
        options |= {"lr": 0.01} if options.get("lr") is not None else {}
        options |= {"capturable": False} if "capturable" in options else {}
        trial.param_groups.append(copy.deepcopy(options))
    return trial
