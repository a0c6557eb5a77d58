"""Small models and helpers that many tests share."""

import copy
import io
import os

import torch
from torch import nn

from ampstep import Hook, LossScale, OptimizerStep, cast_model

MODES = ["fp32", "fp16", "bf16", "fp16-master", "bf16-master"]
MASTER_MODES = ["fp16-master", "bf16-master"]


class Looking(Hook):
    """Makes the step hand out its masters and true gradients."""

    def before_update(self, step):
        pass


def default_engine():
    """What "auto" takes on the tests' device. On the CUDA stand-in alone, Triton can only interpret."""
    if torch.get_default_device().type == "cpu":
        return "numba"
    return "torch-fused" if os.environ.get("TRITON_INTERPRET") == "1" else "triton"


def weight_dtype(mode):
    return {"fp16-master": torch.float16, "bf16-master": torch.bfloat16}.get(mode, torch.float32)


def parameter(values, mode="fp32"):
    return nn.Parameter(torch.as_tensor(values, dtype=torch.float32).to(weight_dtype(mode), copy=True))


def gradient(p, g):
    """A loss whose gradient with respect to `p` is `g`."""
    return (p.float() * torch.as_tensor(g, dtype=torch.float32)).sum()


def poisoned(loss, p, value=float("inf")):
    """`loss` with the same finite value, and `value` in the first element of `p`'s gradient."""
    alias = p.float().clone()
    poison = torch.zeros_like(alias, memory_format=torch.contiguous_format)
    poison.view(-1)[0] = value
    alias.register_hook(lambda _: poison)
    return loss + (alias * 0).sum()


def make_step(optimizer, model=None, *, mode, **options):
    """A step whose fp16 scale is small enough for the first window not to overflow."""
    if mode.startswith("fp16"):
        options.setdefault("loss_scale", LossScale(init_scale=16.0))
    return OptimizerStep(optimizer, model, precision=mode, **options)


def mlp(mode="fp32", seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, 3))
    return cast_model(model, weight_dtype(mode))


def mlp_loss(step, model, index):
    """The loss of `mlp` on batch number `index`, which is the same in every run."""
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(index), device="cpu").to(model[0].weight.device)
    with step.autocast():
        return (model(x).float() - x[:, :3]).square().mean()


def weights(step):
    """Copies of what the optimizer updates: the masters where there are any."""
    return [tensor.detach().clone() for _, tensor in step.named_parameters()]


def snapshot(step, optimizer):
    """All that a skip must leave as it was."""
    parameters = [p.detach().clone() for group in optimizer.param_groups for p in group["params"]]
    return {"masters": weights(step), "weights": parameters, "optimizer": copy.deepcopy(optimizer.state_dict())}


def without_masters(state):
    """An optimizer's `state_dict()` as torch's own class would have it."""
    states = {key: {k: v for k, v in each.items() if k != "master"} for key, each in state["state"].items()}
    return {"state": {key: each for key, each in states.items() if each}, "param_groups": state["param_groups"]}


def through_a_file(state, weights_only=True):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def assert_same(actual, expected, path=""):
    """Bit for bit, through dicts and lists. NaN equals NaN."""
    if isinstance(expected, torch.Tensor):
        if path.endswith(
            (".step", ".mu_product")
        ):  # ASGD makes its counts on a GPU, and torch leaves loaded ones on the host.
            actual, expected = actual.cpu(), expected.cpu()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{path}: {m}")
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
            assert_same(one, other, f"{path}[{index}]")
    else:
        assert actual == expected or (actual != actual and expected != expected), f"{path}: {actual!r} != {expected!r}"


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).clone()
