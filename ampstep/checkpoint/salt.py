"""The salt of compact storage's rounding noise, in `run`."""

from collections.abc import Callable
from functools import partial

from ampstep.checkpoint.outline import damaged, field
from ampstep.checkpoint.section import Draft, Saved
from ampstep.storage.salt import SALTS, Salt


def save(salt: Salt, draft: Draft) -> None:
    draft.run.update(salt=salt.value, previous_salt=salt.previous)


def prepare_load(salt: Salt, saved: Saved) -> Callable[[], None]:
    run, version = saved.run, saved.state["version"]
    if "salt" not in run:
        # Version 2 has no salt. The salt 0 gives a run that began in that version the noise that it had.
        return partial(salt.restore, 0 if version == 2 and run["updates"] else None, 0)
    for name in ("salt", "previous_salt"):
        value = field(run, name, "run")
        if not (name == "salt" and value is None) and (type(value) is not int or value not in SALTS):
            raise damaged(f"run.{name} is {value!r}")
    return partial(salt.restore, run["salt"], run["previous_salt"])
