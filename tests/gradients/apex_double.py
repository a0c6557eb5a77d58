"""A stand-in for `apex.amp` as of NVIDIA apex 25.05, the last release that has it. Unlike apex it runs on a CPU.

It keeps apex's traps, so that driving it wrongly gives wrong weights: masters are made late, an overflow leaves finite
garbage and swallows one `optimizer.step()`, and O1 patches torch for the whole process (see apex_o1.py). What apex
would let pass with a silently wrong result is an AssertionError here.

    with amp_module() as amp:
        model, optimizer = amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
"""

import importlib
import sys
from contextlib import ExitStack, contextmanager
from types import MethodType, ModuleType, SimpleNamespace
from unittest import mock

import torch
from torch import nn

from tests.gradients.apex_o1 import Handle

LEVELS = ["O0", "O1", "O2", "O3"]
GARBAGE = 12345.0
GROWTH_INTERVAL = 2000


@contextmanager
def amp_module():
    """The real `apex.amp` where it imports and the default device is a GPU. Else a double, importable by that name."""
    real = _real_amp()
    if real is None:
        with double() as amp:
            yield amp
        return
    initialize = real.initialize

    def undo_o1():
        """It patches torch for the whole process, and leaves behind the functions that it has patched twice."""
        if hasattr(handle := getattr(real._amp_state, "handle", None), "_deactivate"):
            handle._deactivate()
            handle._is_active = False

    try:
        with mock.patch.object(real, "initialize", lambda *args, **options: undo_o1() or initialize(*args, **options)):
            yield real
    finally:
        undo_o1()


def _real_amp():
    if torch.empty(0).device.type != "cuda":
        return None
    try:
        return importlib.import_module("apex.amp")
    except ImportError:
        return None


@contextmanager
def double():
    package = ModuleType("apex")
    package.amp = Amp("apex.amp")
    with as_modules({"apex": package, "apex.amp": package.amp}), package.amp.patches:
        yield package.amp


@contextmanager
def as_modules(modules):
    """Puts `modules` into `sys.modules` for a while. `None` makes an import fail."""
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)


class Amp(ModuleType):
    def __init__(self, name):
        super().__init__(name)
        self.patches, self._handle = ExitStack(), Handle()

    def disable_casts(self):
        return self._handle.disable_casts()

    def initialize(
        self, model, optimizers, enabled=True, opt_level="O1", loss_scale=None, max_loss_scale=2.0**24, verbosity=1
    ):
        self._amp_state = SimpleNamespace()
        if not enabled:
            return model, optimizers
        assert opt_level in LEVELS and all(p.dtype is torch.float32 for p in model.parameters())
        if loss_scale is None:
            loss_scale = "dynamic" if opt_level in ("O1", "O2") else 1.0
        self._level, self._dynamic, self._ceiling = opt_level, loss_scale == "dynamic", max_loss_scale
        self._scaler = {"loss_scale": min(2.0**16, max_loss_scale) if self._dynamic else loss_scale, "unskipped": 0}
        self.patches.close()
        if opt_level == "O1":
            self._amp_state.handle = self._handle = Handle()
            self._handle.patch_torch(self.patches)
        elif opt_level != "O0":
            _cast_to_half(model, keep_batch_norm=opt_level == "O2")
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            _take_over(optimizer, opt_level, self.disable_casts)
        return model, optimizers

    def master_params(self, optimizer):
        return iter(_members(optimizer))

    def state_dict(self):
        return {"loss_scaler0": dict(self._scaler)}

    def load_state_dict(self, state):
        assert list(state) == ["loss_scaler0"]
        self._scaler = {key: state["loss_scaler0"][key] for key in self._scaler}

    @contextmanager
    def scale_loss(self, loss, optimizers, delay_unscale=False, delay_overflow_check=False):
        assert not (delay_unscale or delay_overflow_check), "delaying sums in fp16, and loses gradients or overflows"
        assert not isinstance(optimizers, tuple), "apex counts the gradients twice for a tuple"
        optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
        scale = self._scaler["loss_scale"]
        if scale == 1 and not self._dynamic and self._level != "O2":
            yield loss.float()
            self._handle._clear_cache()
            return
        for optimizer in optimizers:
            optimizer._amp_lazy_init()
        pairs = [pair for optimizer in optimizers for pair in _pairs(optimizer._amp_stash)]
        aside = [master.grad for _, master in pairs]
        for weight, master in pairs:
            weight.grad = master.grad = None

        yield loss.float() * scale

        overflow = False
        for (weight, master), earlier in zip(pairs, aside, strict=True):
            if weight.grad is None:
                master.grad = earlier
                continue
            overflow = overflow or (self._dynamic and not weight.grad.isfinite().all())
            if not overflow:
                true = weight.grad.to(master.dtype) * (1 / scale)
                master.grad = true if earlier is None else true + earlier
            elif master is not weight:
                master.grad = torch.full_like(master, GARBAGE)
        self._move_scale(overflow)
        for optimizer in optimizers if overflow else ():
            _swallow_next_step(optimizer)
        self._handle._clear_cache()

    def _move_scale(self, overflow):
        scale, clean = self._scaler["loss_scale"], self._scaler["unskipped"] + 1
        if overflow:
            scale, clean = scale / 2, 0
        elif self._dynamic and clean == GROWTH_INTERVAL:
            scale, clean = min(2 * scale, self._ceiling), 0
        self._scaler = {"loss_scale": scale, "unskipped": clean}


def _cast_to_half(model, keep_batch_norm):
    for layer in model.modules():
        if not (keep_batch_norm and isinstance(layer, nn.modules.batchnorm._BatchNorm)):
            for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
                if tensor.is_floating_point():
                    tensor.data = tensor.data.half()
    forward = model.forward
    model.forward = lambda *inputs: forward(*(x.half() if x.is_floating_point() else x for x in inputs)).float()


def _members(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _pairs(stash):
    """(what autograd reaches, what the optimizer updates), for the parameters that apex knows."""
    if not hasattr(stash, "all_fp32_from_fp16_params"):
        return [(p, p) for p in stash.all_fp16_params + stash.all_fp32_params]
    halves = list(zip(stash.all_fp16_params, stash.all_fp32_from_fp16_params, strict=True))
    return halves + [(p, p) for p in stash.all_fp32_from_fp32_params]


def _take_over(optimizer, level, disable_casts):
    assert not hasattr(optimizer, "_amp_stash"), "amp.initialize may see an optimizer only once"
    stash = SimpleNamespace(lazy_init_called=False, already_patched=False, params_have_scaled_gradients=False)
    plain_step, plain_add = optimizer.step, optimizer.add_param_group

    def enlist(parameter):
        """Returns what takes the parameter's place in its group."""
        half = parameter.dtype is torch.float16
        if level != "O2":
            (stash.all_fp16_params if half else stash.all_fp32_params).append(parameter)
        elif parameter.requires_grad and not half:
            stash.all_fp32_from_fp32_params.append(parameter)
        elif parameter.requires_grad:
            master = parameter.detach().float().requires_grad_()
            stash.all_fp16_params.append(parameter)
            stash.all_fp32_from_fp16_params.append(master)
            if parameter in optimizer.state:
                optimizer.state[master] = optimizer.state.pop(parameter)
            return master
        return parameter

    def lazy_init(self):
        if stash.lazy_init_called:
            return
        stash.lazy_init_called, stash.all_fp16_params = True, []
        for name in ("all_fp32_from_fp16_params", "all_fp32_from_fp32_params") if level == "O2" else ():
            setattr(stash, name, [])
        if level != "O2":
            stash.all_fp32_params = []
        for group in self.param_groups:
            group["params"][:] = map(enlist, list(group["params"]))
        if level == "O2":
            self.load_state_dict(self.state_dict())  # Widens the state, and replaces the group dicts.

    def add_param_group(self, group):
        lazy_init(self)
        given = group["params"]
        group["params"] = [enlist(p) for p in ([given] if isinstance(given, torch.Tensor) else given)]
        plain_add(group)

    def step_with_masters(self, closure=None):
        if closure is not None:
            raise RuntimeError("O2 takes no closure")
        known = {id(master) for _, master in _pairs(stash)}
        assert all(p.grad is None or id(p) in known for p in _members(self)), "a gradient that apex never unscaled"
        plain_step()
        for weight, master in zip(stash.all_fp16_params, stash.all_fp32_from_fp16_params, strict=True):
            weight.data.copy_(master.data)
            master.grad = None

    def step_without_casts(self, *args, **kwargs):
        with disable_casts():
            return plain_step(*args, **kwargs)

    def zero_grad(self):
        lazy_init(self)
        for weight, master in _pairs(stash):
            if weight.grad is not None:
                weight.grad.zero_()
            if master is not weight:
                master.grad = None

    replacements = {"_amp_lazy_init": lazy_init, "add_param_group": add_param_group}
    if level == "O1":
        replacements["step"] = step_without_casts
    if level == "O2":
        replacements.update(step=step_with_masters, zero_grad=zero_grad)
    optimizer._amp_stash = stash
    for name, function in replacements.items():
        setattr(optimizer, name, MethodType(function, optimizer))


def _swallow_next_step(optimizer):
    stash, working_step = optimizer._amp_stash, optimizer.step
    if stash.already_patched:
        return

    def swallow(closure=None):
        if closure is not None:
            raise RuntimeError("a skipped step takes no closure")
        for master in getattr(stash, "all_fp32_from_fp16_params", ()):
            master.grad = None
        optimizer.step, stash.already_patched = working_step, False

    optimizer.step, stash.already_patched = swallow, True
