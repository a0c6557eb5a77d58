"""Ways to train with AdamW and a clipped norm. `accumulate` is a backward pass, and `update` the rest."""

import importlib.util

import torch
from torch.nn.utils import clip_grad_norm_

from ampstep import LossScale, OptimizerStep, optim
from ampstep.storage.compact import parse_compact

ADAMW = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
MAX_NORM = 1.0
SCALE = 1024.0
BF16_STEP = 2.0**-12  # At the largest of the weights.

MODES = ["fp32", "fp16", "bf16", "fp16-master", "bf16-master"]
FORMATS = ["32/32", "32/16", "16/16", "24/8", "32/16/16", "24/8/8", "24/4/8", "16/8/8"]
OTHER_OPTIMIZERS = {"Muon": "24/16/8", "Adafactor": "24/32/8"}
BASELINE = "GradScaler + fused AdamW"
DROP_IN = "ampstep.optim.AdamW, 24/8"


class Contender:
    dtype = torch.float32
    # How far its first update may be from float64's: the weights absolutely, and the first moments relatively.
    weight_error, moment_error = 1e-6, 0.03

    def close_window(self, loss, micro_batches, retain_graph=True):
        for _ in range(micro_batches):
            self.accumulate(loss, micro_batches, retain_graph)
        self.update()

    def fp32_weights(self):
        return list(self.model.parameters())

    def first_moments(self):
        return [state["exp_avg"] for state in self.optimizer.state_dict()["state"].values()]


class Ampstep(Contender):
    """With an AdamW as most people build it: no `fused=True`."""

    def __init__(self, mode, engine, **options):
        if "/" in mode:
            mode, options["storage"] = "bf16-master", parse_compact(mode)
            self.weight_error = {32: 1e-6, 24: 2e-6, 16: BF16_STEP}[options["storage"].master_bits]
            self.moment_error = {32: 0.03, 16: 0.04, 8: 0.16, 4: None}[options["storage"].state_bits]
            if self.moment_error is None:  # The weights pay for the first moment's 3 bits, by up to half a step.
                self.weight_error, self.first_moments = 0.5 * ADAMW["lr"], lambda: None
            else:
                # The smallest gradient has the 8-bit code 16, an eighth from its neighbours, and is rounded twice.
                self.moment_error += {32: 0, 16: 0.01, 8: 0.2}[options["storage"].grad_bits]
        self.mode, self.engine, self.options = mode, engine, options
        self.dtype = {"fp16-master": torch.float16, "bf16-master": torch.bfloat16}.get(mode, torch.float32)

    def build(self, model, device, **adamw):
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), **ADAMW | adamw)
        options = {"max_grad_norm": None if "clip" in self.options else MAX_NORM, **self.options}
        if self.mode.startswith("fp16"):
            options["loss_scale"] = LossScale(SCALE)
        self.step = OptimizerStep(self.optimizer, model, precision=self.mode, engine=self.engine, **options)
        return self

    def accumulate(self, loss, micro_batches, retain_graph=True):
        # Left open so that the update can be timed apart. It is the same code that a closing call runs.
        self.step.accumulation_steps = None
        self.step(loss, retain_graph=retain_graph)

    def update(self):
        assert self.step.flush().updated

    def close_window(self, loss, micro_batches, retain_graph=True):
        self.step.accumulation_steps = micro_batches
        for _ in range(micro_batches):
            result = self.step(loss, retain_graph=retain_graph)
        assert result.updated

    def fp32_weights(self):
        with self.step.fp32_weights():
            return [parameter.detach() for parameter in self.model.parameters()]


class OtherOptimizer(Ampstep):
    """Muon or Adafactor with torch's defaults. Muon takes only matrices, and leaves the vectors to AdamW."""

    def __init__(self, kind, mode):
        super().__init__(mode, "auto")
        self.kind = kind

    def build(self, model, device):
        theirs = [each for each in model.parameters() if self.kind != "Muon" or each.ndim == 2]
        vectors = [each for each in model.parameters() if self.kind == "Muon" and each.ndim != 2]
        optimizers = [getattr(torch.optim, self.kind)(theirs), *([torch.optim.AdamW(vectors)] if vectors else [])]
        self.model, self.step = model, OptimizerStep(optimizers, model, max_grad_norm=MAX_NORM, **self.options)
        return self


class Recipe(Contender):
    """The loop of torch's "Automatic Mixed Precision examples". Without `scaled`, the one for bf16 and fp32."""

    def __init__(self, fused, scaled=True):
        self.fused, self.scaled = fused, scaled

    def make_optimizer(self, **adamw):
        return torch.optim.AdamW(self.parameters, fused=self.fused, **adamw)

    def build(self, model, device, **adamw):
        self.model, self.parameters = model, list(model.parameters())
        self.optimizer = self.make_optimizer(**ADAMW | adamw)
        self.scaler = torch.amp.GradScaler(device, init_scale=SCALE, enabled=self.scaled)
        return self

    def accumulate(self, loss, micro_batches, retain_graph=True):
        self.scaler.scale(loss / micro_batches if micro_batches > 1 else loss).backward(retain_graph=retain_graph)

    def clip(self):
        clip_grad_norm_(self.parameters, MAX_NORM)

    def update(self):
        self.scaler.unscale_(self.optimizer)
        self.clip()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class LowMemory(Recipe):
    """The loop without a scaler on bf16 weights, around an optimizer that keeps no masters."""

    dtype = torch.bfloat16
    weight_error, moment_error = 2 * BF16_STEP, 0.05

    def __init__(self, module, name, **options):
        super().__init__(fused=None, scaled=False)
        self.kind, self.options = getattr(importlib.import_module(module), name), options

    def make_optimizer(self, **adamw):
        return self.kind(self.parameters, **adamw, **self.options)

    def first_moments(self):
        if "8bit" in self.kind.__name__:  # Each package has its own codes for them.
            return None
        is_debiased = self.kind.__module__.startswith("optimi")
        return [moment * (1 - ADAMW["betas"][0]) if is_debiased else moment for moment in super().first_moments()]


class DropIn(Recipe):
    """The same loop around `ampstep.optim.AdamW`, which clips by itself."""

    dtype = torch.bfloat16

    def __init__(self, storage):
        super().__init__(fused=None, scaled=False)
        self.storage, step = storage, Ampstep(storage or "bf16-master", "auto")
        self.weight_error, self.moment_error = step.weight_error, step.moment_error

    def make_optimizer(self, **adamw):
        return optim.AdamW(self.parameters, storage=self.storage, max_grad_norm=MAX_NORM, **adamw)

    def clip(self):
        pass

    def fp32_weights(self):
        with self.optimizer.fp32_weights():
            return [parameter.detach() for parameter in self.parameters]


class CpuAdam(Recipe):
    """DeepSpeed's optimizer for offload, on fp32 weights without a scaler. It is built when it is first used."""

    def __init__(self):
        super().__init__(fused=None, scaled=False)

    def make_optimizer(self, **adamw):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        return DeepSpeedCPUAdam(self.parameters, adamw_mode=True, **adamw)


class Compiled(Recipe):
    """Clipping and the optimizer in one compiled graph. GradScaler's own calls cannot be traced, and stay outside."""

    def __init__(self):
        super().__init__(fused=None)

    def build(self, model, device):
        super().build(model, device)
        torch.compiler.reset()
        eager_step = self.optimizer.step

        @torch.compile
        def clip_and_step():
            clip_grad_norm_(self.parameters, MAX_NORM)
            eager_step()

        self.optimizer.step = clip_and_step
        return self

    def clip(self):
        pass


class ForeachMasters(Recipe):
    """fp16 weights and fp32 masters by hand, with multi-tensor copies around the fused recipe."""

    dtype = torch.float16

    def __init__(self):
        super().__init__(fused=True)

    def build(self, model, device):
        self.model, self.weights = model, list(model.parameters())
        self.parameters = [weight.detach().float() for weight in self.weights]
        self.sums = [torch.empty_like(master) for master in self.parameters]
        self.optimizer = torch.optim.AdamW(self.parameters, fused=True, **ADAMW)
        self.scaler = torch.amp.GradScaler(device, init_scale=SCALE)
        self.filled = False
        return self

    def accumulate(self, loss, micro_batches, retain_graph=True):
        if self.weights[0].grad is not None:
            self._widen()
        super().accumulate(loss, micro_batches, retain_graph)

    def _widen(self):
        (torch._foreach_add_ if self.filled else torch._foreach_copy_)(self.sums, [w.grad for w in self.weights])
        self.filled = True
        for weight in self.weights:
            weight.grad = None

    def update(self):
        self._widen()
        self.filled = False
        for master, total in zip(self.parameters, self.sums, strict=True):
            master.grad = total
        super().update()
        with torch.no_grad():
            torch._foreach_copy_(self.weights, self.parameters)

    def fp32_weights(self):
        return self.parameters


class Accelerate(Contender):
    """In bf16, its fastest: no scaler, and fused AdamW. It has no fp16 on a CPU."""

    def build(self, model, device):
        from accelerate import Accelerator

        self.accelerator = Accelerator(cpu=device == "cpu", mixed_precision="bf16")
        self.model, self.parameters = model, list(model.parameters())
        self.optimizer = self.accelerator.prepare(torch.optim.AdamW(self.parameters, fused=True, **ADAMW))
        return self

    def accumulate(self, loss, micro_batches, retain_graph=True):
        self.accelerator.gradient_accumulation_steps = micro_batches
        self.accelerator.backward(loss, retain_graph=retain_graph)

    def update(self):
        self.accelerator.clip_grad_norm_(self.parameters, MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Fabric(Contender):
    """In bf16, its fastest. With a scaler it refuses to clip for a fused optimizer."""

    def build(self, model, device):
        import lightning.fabric

        self.fabric = lightning.fabric.Fabric(accelerator=device, devices=1, precision="bf16-mixed")
        self.model = model
        self.optimizer = self.fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), fused=True, **ADAMW))
        return self

    def accumulate(self, loss, micro_batches, retain_graph=True):
        self.fabric.backward(loss / micro_batches if micro_batches > 1 else loss, retain_graph=retain_graph)

    def update(self):
        self.fabric.clip_gradients(self.model, self.optimizer, max_norm=MAX_NORM, error_if_nonfinite=False)
        self.optimizer.step()
        self.optimizer.zero_grad()


PEERS = {
    BASELINE: lambda: Recipe(fused=True),
    "GradScaler + default AdamW": lambda: Recipe(fused=None),
    "GradScaler + torch.compile": Compiled,
    "no scaler + fused AdamW": lambda: Recipe(fused=True, scaled=False),
    "foreach masters": ForeachMasters,
    "Accelerate": Accelerate,
    "Fabric": Fabric,
    "DeepSpeed CPUAdam": CpuAdam,
    DROP_IN: lambda: DropIn("24/8"),
    "plain bf16 AdamW": lambda: LowMemory("torch.optim", "AdamW", fused=True),
    "optimi, Kahan sums": lambda: LowMemory("optimi", "AdamW", kahan_sum=True),
    "torchao, stochastic rounding": lambda: LowMemory("torchao.optim", "_AdamW", bf16_stochastic_round=True),
    "torchao, 8-bit": lambda: LowMemory("torchao.optim", "AdamW8bit", bf16_stochastic_round=True),
    "bitsandbytes, 8-bit": lambda: LowMemory("bitsandbytes.optim", "AdamW8bit"),
}
LOW_MEMORY = list(PEERS)[-5:]
_PACKAGES = {name: name.split(",")[0] for name in LOW_MEMORY[1:]} | {"Accelerate": "accelerate", "Fabric": "lightning"}
_PACKAGES["DeepSpeed CPUAdam"] = "deepspeed"


def fast_engine(device):
    return "numba" if device == "cpu" else "triton"


def names(device):
    """Peers by their name, and ampstep as "<engine> <mode or compact format>"."""
    fast = [f"{fast_engine(device)} {mode}" for mode in MODES + FORMATS]
    others = [f"torch-fused {mode}" for mode in MODES] + [
        "torch fp16",
        "torch fp16-master",
        "torch 32/16",
        "torch 24/8",
    ]
    return [*fast, *others, *(name for name in PEERS if device == "cpu" or "CPU" not in name)]


def side_by_side(device):
    """Those whose loss is measured after a short run. `bench.long_quality` has the other formats."""
    return [BASELINE, *(f"{fast_engine(device)} {mode}" for mode in ("bf16-master", "32/16", "24/8")), *LOW_MEMORY]


def missing_package(name):
    package = _PACKAGES.get(name) or next((e for e in ("numba", "triton") if name.startswith(e)), None)
    return package if package and importlib.util.find_spec(package) is None else None


def make(name):
    if name.split()[0] in OTHER_OPTIMIZERS:
        return OtherOptimizer(*name.split())
    return PEERS[name]() if name in PEERS else Ampstep(*reversed(name.split()))
