"""What lasts from one call of `train()` to the next, and what must start anew."""

import copy
import gc
from collections.abc import Mapping
from typing import Any

from torch import nn

from ampstep.compat.torch_internals import version
from ampstep.compat.weak_hook import Registration
from ampstep.hooks.ema import EMA
from ampstep.hooks.restore_buffers import RestoreBuffers
from ampstep.weights.master import Master, Owner


class KeptMasters:
    """Holds the masters that a model has now, so that the next step finds them even if their own step is gone.

    A master whose weight is loaded meanwhile loses its low bits, which belong to the run before.
    """

    def __init__(self, model: nn.Module) -> None:
        self._owner, self._versions = Owner(), dict[Master, int]()
        self._masters = {each.weight: Master.of(each.weight, self._owner, each.bits) for each in living_masters(model)}
        holders = [each for each in model.modules() if any(p in self._masters for p in each.parameters(recurse=False))]
        # The hooks are on the innermost modules, since a load may begin at any module above them.
        self._hooks = [
            Registration(register, method)
            for each in holders
            for register, method in (
                (each.register_load_state_dict_pre_hook, self._before_load),
                (each.register_load_state_dict_post_hook, self._after_load),
            )
        ]

    @classmethod
    def of_other_steps(cls, model: nn.Module) -> "KeptMasters":
        if living_masters(model):
            gc.collect()  # Whether a deleted trainer's masters are inherited must not depend on when Python collects.
        return cls(model)

    def _before_load(self, module: nn.Module, *_: object) -> None:
        for weight in module.parameters(recurse=False):
            if (master := self._masters.get(weight)) is not None:
                self._versions[master] = version(weight)

    def _after_load(self, module: nn.Module, *_: object) -> None:
        for weight in module.parameters(recurse=False):
            master = self._masters.get(weight)
            if master is None or self._versions.pop(master, None) in (None, version(weight)):
                continue
            # After a cast, in a resume or inside one of its `with` blocks, the step decides what the load means.
            if weight.dtype is master.dtype and not (master.is_resuming or master.is_swapped_in or master.is_averaged):
                if master.has_moved:
                    master.fit()
                master.drop_low_bits()


def living_masters(model: nn.Module) -> list[Master]:
    weights = set(model.parameters())
    return [master for master in Master.living() if master.weight in weights and master.weight.dtype is master.dtype]


class FreshHooks:
    """Puts the hooks and the clipper back to their start, for a run that has nothing to do with the last one."""

    def __init__(self, options: Mapping[str, Any], *, copies_states: bool) -> None:
        """Without `copies_states` it resets only an `EMA`, since a user's hook may have no state to give yet."""
        self._states: list[tuple[Any, Any]] = []
        for each in (*options["hooks"], options.get("clip", ())):
            if isinstance(each, EMA):
                self._states.append((each, {"parameters": {}, "started": []}))
            elif isinstance(each, RestoreBuffers):
                continue  # It takes a new copy from each step's model.
            elif copies_states and hasattr(each, "state_dict") and hasattr(each, "load_state_dict"):
                self._states.append((each, copy.deepcopy(each.state_dict())))

    def restore(self) -> None:
        for each, state in self._states:
            each.load_state_dict(copy.deepcopy(state))
