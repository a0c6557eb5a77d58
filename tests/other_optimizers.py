"""Every optimizer of torchao, timm, optimi, pytorch_optimizer and prodigyopt, and a run of each, plain and ours."""

import importlib
import importlib.util
import inspect
import random
import sys
from functools import cache, partial
from types import ModuleType

import numpy as np
import torch
from torch import nn

from ampstep import OptimizerStep
from tests.support import gradient, through_a_file, weight_dtype

PACKAGES = ["torchao.optim", "timm.optim", "optimi", "pytorch_optimizer", "prodigyopt"]
# torchao keeps 8-bit state only for tensors of 4,096 elements or more.
SHAPES = [(64, 64), (8, 6), (8,)]
SPECIAL_SHAPES = {"LoRARite": [(2, 8), (8, 2)], "SpectralSphere": SHAPES[:2]}
OPTIONS = {"SGDP": {"lr": 0.01}}
UPDATES, RESUMED_AT = 6, 3


@cache
def load(package):
    top = package.split(".")[0]
    if (spec := importlib.util.find_spec(top)) is None:
        return None
    if top == "timm" and top not in sys.modules:
        # Its optimizers without the rest of it, which needs torchvision.
        sys.modules["timm"] = importlib.util.module_from_spec(spec)
        sys.modules["timm.models"] = ModuleType("timm.models")
        sys.modules["timm.models"].group_parameters = None
    return importlib.import_module(package)


def classes(package):
    members = vars(load(package) or object).items()
    return {
        name: kind
        for name, kind in sorted(members)
        if inspect.isclass(kind)
        and issubclass(kind, torch.optim.Optimizer)
        and kind.__module__.startswith(package.split(".")[0])
        and not inspect.isabstract(kind)
    }


def make(kind, model):
    """With its defaults, and with whatever it cannot do without. A wrapper gets AdamW or SGD."""
    parameters = list(model.parameters())
    arguments = list(inspect.signature(kind.__init__).parameters.values())[1:]
    required = [
        each.name for each in arguments if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    given = {"model": model, "params": parameters, "lr": 0.01, "num_data": 10, "num_iterations": 100}
    if kind.__module__.startswith("pytorch_optimizer") and ("Muon" in kind.__name__ or kind.__name__ == "AdaGO"):
        given["params"] = [{"params": [p], "use_muon": p.ndim == 2} for p in parameters]
    if kind.__name__ == "GSAM":
        given["base_optimizer"] = base = torch.optim.SGD(parameters, lr=0.01)
        package = load("pytorch_optimizer")
        given["rho_scheduler"] = package.ProportionScheduler(package.CosineScheduler(base, 10, 0.01), max_lr=0.01)
    elif "params" in required:
        given["base_optimizer"] = torch.optim.SGD
    else:
        given["optimizer"] = given["base_optimizer"] = torch.optim.AdamW(parameters, lr=0.01)
    extra = {"lr": 0.01} if "base_optimizer" in required and "params" in required else {}
    if "triton" in [each.name for each in arguments]:
        extra["triton"] = False
    optimizer = kind(**{name: given[name] for name in required}, **extra, **OPTIONS.get(kind.__name__, {}))
    if callable(getattr(optimizer, "train", None)):
        optimizer.train()
    return optimizer


def _draw(seed, shape):
    """Values that every mode holds exactly, none of them 0."""
    generator = torch.Generator().manual_seed(seed)
    return (2 * torch.randint(-8, 8, shape, generator=generator) + 1) / 16


def _model(kind, mode, seed):
    return nn.ParameterList(
        _draw(seed, shape).to(weight_dtype(mode)) for shape in SPECIAL_SHAPES.get(kind.__name__, SHAPES)
    )


def _loss(model, update):
    """Its value is always 1, since one optimizer reads that and 16-bit weights would change it."""
    loss = sum(gradient(p, _draw(100 + update, p.shape)) for p in model)
    return loss - loss.detach() + 1


def _seed(update):
    """Random generators are the user's to save."""
    torch.manual_seed(update)
    random.seed(update)
    np.random.seed(update)


def takes_closure(kind):
    return "SAM" in kind.__name__ or kind.__name__ == "AliG"


def plain_run(kind):
    _seed(0)
    model = _model(kind, "fp32", 0)
    optimizer = make(kind, model)

    @torch.enable_grad()
    def closure():
        model.zero_grad()
        loss = _loss(model, update)
        loss.backward()
        return loss.detach().double()

    for update in range(UPDATES):
        _seed(update)
        closure()
        optimizer.step(closure) if takes_closure(kind) else optimizer.step()
    return [p.detach() for p in model]


def resumed_run(kind, mode):
    def build(seed):
        _seed(seed)
        model = _model(kind, mode, seed)
        options = {"loss_scale": 16.0} if mode == "fp16" else {}
        return model, OptimizerStep(
            make(kind, model), model, precision=mode, reevaluate=takes_closure(kind) or None, **options
        )

    model, step = build(0)
    for update in range(UPDATES):
        if update == RESUMED_AT:
            saved = through_a_file([model.state_dict(), step.state_dict()], weights_only=False)
            model, step = build(1)
            model.load_state_dict(saved[0])
            step.load_state_dict(saved[1])
        _seed(update)
        assert step(partial(_loss, model, update)).updated
    return [tensor.detach() for _, tensor in step.named_parameters()]
