"""Starting the hooks anew for a run that has nothing to do with the last one."""

import copy
from collections.abc import Mapping
from typing import Any

from ampstep.hooks.ema import EMA
from ampstep.hooks.restore_buffers import RestoreBuffers


class FreshHooks:
    """Puts the hooks and the clipper back to their start."""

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
