"""`step.state_dict()`."""

from typing import Any

from ampstep._build import Parts
from ampstep.checkpoint import VERSION
from ampstep.checkpoint.open_window import save_windows
from ampstep.checkpoint.optimizer_state import describe_optimizers, save_states
from ampstep.checkpoint.outline import seal, snapshot, without_empty
from ampstep.checkpoint.stateful import save_companions
from ampstep.errors import CheckpointError


def save_state(parts: Parts, mid_window: bool) -> dict[str, Any]:
    parts.access.check_not_busy("state_dict()", CheckpointError)
    parameters, tally = parts.parameters, parts.tally
    parameters.refresh()
    # Edits of the weights are not looked for: they are in the model's state, and are found after loading.
    parts.weights.publish_edits()
    parts.weights.refresh()
    masters = {slot: master for slot in parameters.slots if (master := parts.weights.to_save(slot)) is not None}
    companions, companion_tensors = save_companions(parts)
    run = {
        "precision": parts.mode.value,
        "named": parameters.model is not None,
        "parameters": [
            {
                "name": slot.name,
                "shape": list(slot.parameter.shape),
                "dtype": str(slot.target.dtype),
                "master_for": str(masters[slot][1]) if slot in masters else None,
            }
            for slot in parameters.slots
        ],
        "optimizers": describe_optimizers(parameters),
        "companions": companions,
        "scale": parts.scale.state_dict(),
        "updates": tally.updates,
        "skips": tally.skips,
        "skips_in_a_row": tally.skips_in_a_row,
        "accumulation_steps": parts.accumulation_steps,
        "built_with_accumulation_steps": parts.built_with_accumulation_steps,
        "pending": parts.access.window.pending,
        "world_size": parts.ranks.size,
        "sharded": parameters.any_sharded,
        "ranks": parts.ranks.state_dict(),
    }
    state = {
        "version": VERSION,
        "run": seal(run, "run", parts.log),
        "masters": {slot.name: snapshot(master) for slot, (master, _) in masters.items()},
        "optimizer_state": save_states(parameters, parts.log),
        "companion_tensors": companion_tensors,
        **save_windows(parts, mid_window),
    }
    return without_empty(state)
