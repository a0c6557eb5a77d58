"""The settings of one run, as plain data, and the strategies that draw them."""

import math
from dataclasses import dataclass, replace

from hypothesis import strategies as st

# Odd sizes leave a tail after a vectorised loop. "norm" stays in fp32 in every mode. "wide" spans several of an
# engine's chunks, and is in few runs because it is slow.
SHAPES = {
    "matrix": (3, 4),
    "bias": (5,),
    "kernel": (2, 3, 2, 2),
    "norm": (4,),
    "row": (1, 67),
    "scalar": (),
    "empty": (0, 3),
    "wide": (257, 257),
}
SPARES = {"head": (2, 3), "head_bias": (3,)}  # In the model from the start, for `add_param_group`.

SECOND_STEPS = ("row", "kernel")

RATES = [0.1, 0.01, 0.5, 0.003, 0.0]
DECAYS = [0.0, 0.1, 0.01]
BETAS = [(0.9, 0.999), (0.5, 0.9), (0.8, 0.95)]
EPSILONS = [1e-8, 1e-3]
OPTIONS = {
    "SGD": {"momentum": [0.9, 0.0, 0.5], "dampening": [0.0, 0.25], "nesterov": [False, True]},
    "Adam": {"betas": BETAS, "eps": EPSILONS, "amsgrad": [False, False, True]},
    "AdamW": {"betas": BETAS, "eps": EPSILONS, "amsgrad": [False, False, True]},
    "RMSprop": {"alpha": [0.99, 0.5], "eps": EPSILONS, "momentum": [0.0, 0.9], "centered": [False, True]},
    "Adagrad": {"lr_decay": [0.0, 0.1], "eps": EPSILONS},
    "Adamax": {"betas": BETAS, "eps": EPSILONS},  # It has no rule, so it runs its own step beside the kernels.
}
CLIPS = [
    (None, None, None),
    (None, None, None),
    ("max_grad_norm", 1.0, 2.0),
    ("max_grad_norm", 12.0, 2.0),
    ("norm", 0.01, 2.0),
    ("norm", 20.0, 1.0),
    ("norm", 3.0, 3.0),
    ("norm", 1.5, math.inf),
    ("per_group", 4.0, 2.0),
    ("per_group", 1.5, math.inf),
    ("value", 0.75, None),
    ("value", 3.0, None),
    ("function", 0.75, None),
]
STORAGES = [None] * 7 + [(master_bits, state_bits) for master_bits in (32, 24, 16) for state_bits in (32, 16, 8)]
HOOKS = [(), (), (), (), ("backward",), ("watch",), ("edit",), ("norms", "after"), ("ema",), ("optimizer",)]


@dataclass(frozen=True)
class Optimizer:
    kind: str
    implementation: str  # "default", "single", "foreach", "fused" or "tensor_lr"
    groups: tuple  # (names, options)
    initial_sum: float = 0.0  # Adagrad's, which it takes for all groups at once.


@dataclass(frozen=True)
class Recipe:
    mode: str
    optimizers: tuple
    accumulation_steps: int | None
    clip: tuple  # (kind, limit, order of the norm)
    weight_decay: float | str | None
    no_decay: bool
    scale_kind: str
    scale_settings: dict
    scheduler: str | None
    hooks: tuple
    on_nonfinite: str
    max_consecutive_skips: int | None
    on_stray_grad: str
    frozen: tuple
    weight_unit: float  # Multiplies every micro-batch's weight, which must change nothing.
    watch_masters: bool
    alias: str | None  # Whether "alias" is a second Parameter on the memory of "matrix": "same" or "transposed".
    second_step: str | None  # The engine of another step that trains SECOND_STEPS on the same model.
    seed: int
    compact: tuple | None = None  # The bits of the masters and of the state.

    @property
    def compute(self):
        return self.mode[:4]

    def storage(self, name):
        return self.compute if self.mode.endswith("master") and name != "norm" else "fp32"

    @property
    def grad_bits(self):
        """Few runs have compact sums, since their rounding makes every bound wide."""
        return 32 if self.compact is None else {1: 8, 2: 16, 3: 8}.get(self.seed // 2 % 8, 32)

    def bits(self, name):
        """Those of a weight's master, or 0 if that is not split; and those of its state."""
        if self.compact is None:
            return 0, 32
        is_split = self.storage(name) == "bf16" and not (self.alias and name in ("matrix", "alias"))
        return self.compact[0] * is_split, self.compact[1]


def one_of(*values):
    return st.sampled_from(values)


@st.composite
def group_options(draw, kind, may_decay):
    options = {key: draw(one_of(*values)) for key, values in OPTIONS[kind].items()}
    options["lr"] = draw(one_of(*RATES[:-1]))
    options["maximize"] = draw(one_of(False, False, True))
    options["weight_decay"] = draw(one_of(*DECAYS)) if may_decay else 0.0
    if options.get("nesterov"):
        options.update(momentum=options["momentum"] or 0.9, dampening=0.0)
    return options


@st.composite
def optimizers(draw, names, may_decay):
    kind = draw(one_of(*["AdamW", "SGD", "Adam", "RMSprop", "Adagrad"] * 2, "Adamax"))
    fast = ["fused", "fused", "tensor_lr"] if kind in ("AdamW", "SGD", "Adam") else []
    count = draw(one_of(1, 2, 3))
    groups = tuple((names[index::count], draw(group_options(kind, may_decay))) for index in range(count))
    initial_sum = draw(one_of(0.0, 0.25)) if kind == "Adagrad" else 0.0
    return Optimizer(kind, draw(one_of("default", "single", "foreach", *fast)), groups, initial_sum)


@st.composite
def scales(draw, mode):
    fp16 = mode.startswith("fp16")
    kind = draw(one_of("dynamic", "scaler", "static", *(["dynamic", "disabled"] if fp16 else ["none"] * 4)))
    if kind in ("none", "disabled"):
        return kind, {}
    if kind == "static":
        return kind, {"init_scale": draw(one_of(128.0, 0.5, 24.0))}
    settings = {"init_scale": draw(one_of(64.0, 4.0, 1024.0)), "growth_interval": draw(one_of(2, 3, 1, 2000))}
    settings["growth_factor"], settings["backoff_factor"] = draw(
        one_of((2.0, 0.5), (2.0, 0.5), (4.0, 0.25), (1.1, 0.7))
    )
    if kind == "dynamic":
        settings.update(hysteresis=draw(one_of(1, 1, 2)), min_scale=2.0, max_scale=2048.0)
    return kind, settings


@st.composite
def recipes(draw, mode):
    names = list(SHAPES)[: draw(one_of(*[7] * 59, 8))]
    weight_decay = draw(one_of(None, 0.1, "decouple"))
    shares = draw(one_of([names], [names], [names], [names[:3], names[3:]]))
    scale_kind, scale_settings = draw(scales(mode))
    specs = [draw(optimizers(share, weight_decay != 0.1)) for share in shares]
    if alias := draw(one_of(None, None, None, "same", "transposed")):
        # Updates of one memory must come one after the other, which torch promises only without `foreach`.
        last = specs.pop() if draw(st.booleans()) else Optimizer("SGD", "single", ())
        group = ["alias"], draw(group_options(last.kind, weight_decay != 0.1))
        specs.append(replace(last, implementation="single", groups=(*last.groups, group)))
    recipe = Recipe(
        mode=mode,
        optimizers=tuple(specs),
        accumulation_steps=draw(one_of(2, 1, 1, 2, 3, 4, None)),
        clip=draw(one_of(*CLIPS)),
        weight_decay=weight_decay,
        no_decay=weight_decay is not None and draw(st.booleans()),
        scale_kind=scale_kind,
        scale_settings=scale_settings,
        scheduler=draw(one_of("exponential", None, "function")),
        hooks=draw(one_of(*HOOKS)),
        on_nonfinite=draw(one_of("skip", "skip", "skip", "raise")),
        max_consecutive_skips=draw(one_of(100, None, 3)),
        frozen=draw(one_of((), (), () if alias else ("matrix",), ("bias", "norm"))),
        on_stray_grad=draw(one_of("warn", "drop", "raise")),
        alias=alias,
        second_step=draw(one_of(None, "auto", "torch")),
        weight_unit=draw(one_of(1.0, 1.0, 4096.0, 1e30, 1e-30, 1e200)),
        watch_masters=draw(one_of(False, False, True)),
        seed=draw(one_of(*range(64))),
    )
    return replace(recipe, compact=draw(one_of(*STORAGES)))
