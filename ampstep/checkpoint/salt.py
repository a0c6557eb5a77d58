"""The salt of compact storage's rounding noise, in `run`."""

from collections.abc import Callable
from functools import partial

from ampstep.checkpoint.outline import damaged, field
from ampstep.checkpoint.section import Draft, Saved, Section
from ampstep.storage.salt import SALTS, Salt


class SaltSection(Section):
    """Saves and loads `run.salt` and `run.previous_salt`."""

    def __init__(self, salt: Salt, is_compact: bool) -> None:
        self._salt, self._is_compact = salt, is_compact

    def save(self, draft: Draft) -> None:
        if self._is_compact:
            draft.run.update(salt=self._salt.value, previous_salt=self._salt.previous)

    def prepare_load(self, saved: Saved) -> Callable[[], None]:
        run, version = saved.run, saved.state["version"]
        if "salt" not in run:
            # Version 2 has no salt. The salt 0 gives a run that began in that version the noise that it had.
            return partial(self._salt.restore, 0 if version == 2 and run["updates"] else None, 0)
        for name in ("salt", "previous_salt"):
            value = field(run, name, "run")
            if not (name == "salt" and value is None) and (type(value) is not int or value not in SALTS):
                raise damaged(f"run.{name} is {value!r}")
        return partial(self._salt.restore, run["salt"], run["previous_salt"])
