"""How far the run has come: counters, the loss scale, the length of a window and the salt of its noise."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ampstep.checkpoint.outline import check_count, damaged, field
from ampstep.checkpoint.section import Draft, Saved, Section
from ampstep.gradients.step_state import StepState
from ampstep.policies.loss_scale import Scale
from ampstep.policies.skipping import SkipPolicy
from ampstep.storage.salt import SALTS, Salt


class ProgressSection(Section):
    """Saves and loads the fields of `run` that hold those."""

    def __init__(self, state: StepState, skips: SkipPolicy, scale: Scale, salt: Salt) -> None:
        self._state, self._skips, self._scale, self._salt = state, skips, scale, salt
        self._built_with = state.accumulation_steps

    def save(self, draft: Draft) -> None:
        draft.run.update(
            scale=self._scale.state_dict(),
            updates=self._skips.updates,
            skips=self._skips.skips,
            skips_in_a_row=self._skips.skips_in_a_row,
            accumulation_steps=self._state.accumulation_steps,
            built_with_accumulation_steps=self._built_with,
        )
        if self._salt.is_needed:
            draft.run.update(salt=self._salt.value, previous_salt=self._salt.previous)

    def prepare_load(self, saved: Saved) -> Callable[[], None]:
        run, skips = saved.run, self._skips
        for name in ("updates", "skips", "skips_in_a_row"):
            check_count(run, name)
        for name in ("accumulation_steps", "built_with_accumulation_steps"):
            check_count(run, name, least=1, optional=True)
        if run["scale"] is not None:
            _check_scale(run["scale"])
        # Version 2 has no salt. The salt 0 gives a run that began in that version the noise that it had.
        salt = run.get("salt", 0 if saved.state["version"] == 2 and run["updates"] else None)
        previous_salt = field(run, "previous_salt", "run") if "salt" in run else 0
        for name, value in (("salt", 0 if salt is None else salt), ("previous_salt", previous_salt)):
            if type(value) is not int or value not in SALTS:
                raise damaged(f"run.{name} is {value!r}")

        def load() -> None:
            self._salt.restore(salt, previous_salt)
            self._scale.forget_window()
            if run["scale"] is not None:
                self._scale.load_state_dict(run["scale"])
            skips.updates, skips.skips, skips.skips_in_a_row = run["updates"], run["skips"], run["skips_in_a_row"]
            # If the step was built with another argument, the user means it, as when the number of ranks changes.
            if run["built_with_accumulation_steps"] == self._built_with:
                self._state.accumulation_steps = run["accumulation_steps"]

        return load


def _check_scale(scale: Mapping[str, Any]) -> None:
    if not 0 < scale["value"] < math.inf:
        raise damaged(f"run.scale.value is {scale['value']!r}")
    for name in ("good_updates", "overflows"):
        if not 0 <= scale[name] < math.inf:
            raise damaged(f"run.scale.{name} is {scale[name]!r}")
