"""The plugin's arguments: their types, from which LightningCLI builds its parser, and the checks that need no model."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ampstep._log import Log
from ampstep._validation import flag, one_of
from ampstep.engines.choice import ENGINES
from ampstep.hooks.base import Hook
from ampstep.hooks.calling import HookList
from ampstep.integrations.driven_step import checked_options
from ampstep.policies.adaptive_clip import AdaptiveClip
from ampstep.policies.clipping import ClipNorm, ClipValue, make_clipper
from ampstep.policies.decay import Decay
from ampstep.policies.loss_scale import LossScale, make_scale
from ampstep.policies.skipping import SkipPolicy
from ampstep.policies.stray_gradients import ACTIONS
from ampstep.storage.compact import Compact, StorageFunction

_LIGHTNINGS_OWN = {"accumulation_steps": "Trainer(accumulate_grad_batches=...)", "scheduler": "configure_optimizers"}


def plugin_options(
    *,
    storage: str | Compact | StorageFunction | None = None,
    offload: Literal["state", "all"] | None = None,
    loss_scale: float | LossScale | GradScaler | None = None,
    max_grad_norm: float | None = None,
    clip: ClipNorm | ClipValue | AdaptiveClip | Callable[[list[Tensor]], object] | None = None,
    weight_decay: float | Literal["decouple"] | None = None,
    no_decay: Callable[[str, Tensor], bool] | None = None,
    hooks: list[Hook] | None = None,
    on_nonfinite: Literal["skip", "raise"] = "skip",
    max_consecutive_skips: int | None = 100,
    reevaluate: bool | None = None,
    cuda_sync: bool = False,
    engine: str = "auto",
    on_stray_grad: Literal["warn", "drop", "raise"] | None = None,
    **others: Any,
) -> dict[str, Any]:
    """Returns `OptimizerStep`'s arguments. A config file lists every option, so `None` counts as not given."""
    given = {name: value for name, value in locals().items() if name != "others" and value is not None}
    options = checked_options(given | others | {"max_consecutive_skips": max_consecutive_skips}, _LIGHTNINGS_OWN)
    make_clipper(clip, max_grad_norm)
    Decay(weight_decay, no_decay, [])
    HookList(options["hooks"])
    SkipPolicy(on_nonfinite, max_consecutive_skips, make_scale(loss_scale, computes_in_fp16=False), Log())
    one_of("offload", offload, (None, "state", "all"))
    one_of("engine", engine, ENGINES)
    one_of("on_stray_grad", options.get("on_stray_grad", "raise"), ACTIONS)
    flag("cuda_sync", cuda_sync)
    flag("reevaluate", options.get("reevaluate", False))
    if options.get("shared_model") is not None:
        raise ValueError("shared_model is for Hogwild, which Lightning does not run. Leave it out.")
    return options
