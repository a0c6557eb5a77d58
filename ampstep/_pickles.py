"""A step as it is pickled: its constructor's arguments and its state, with none of the objects that it is made of.

The optimizers, schedulers and hooks are among the arguments and pickle themselves, and so do the weights' low bits.
"""

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from ampstep import _old_pickles
from ampstep._build import Components, build
from ampstep.checkpoint import VERSION as CHECKPOINT_VERSION
from ampstep.checkpoint.open_window import WindowSection
from ampstep.checkpoint.progress import ProgressSection
from ampstep.checkpoint.section import Draft, Saved
from ampstep.errors import CheckpointError
from ampstep.storage.moments import show_values
from ampstep.weights.kept import ATTRIBUTE, kept_with
from ampstep.weights.optimizer_files import OptimizerFiles
from ampstep.weights.parameters import Slot

VERSION = 1
_SECTIONS = ProgressSection, WindowSection


def pickled(inner: Components, arguments: Mapping[str, Any], follows_casts: bool) -> dict[str, Any]:
    if inner.ranks.largest is not None:
        raise TypeError("A step on several ranks cannot be copied or pickled. Save its state_dict() instead.")
    inner.weights.publish_edits()
    # A copy that is made during a call would never see that call end, so it starts with an empty window.
    draft = Draft(False, has_window=not inner.state.busy, run={"precision": inner.precision.value})
    for kind in _SECTIONS:
        inner.checkpointer.section(kind).save(draft)
    slots = inner.parameters.slots
    return {
        "version": VERSION,
        "arguments": {**arguments, "precision": "auto" if follows_casts else inner.precision.value},
        "optimizers": list(inner.parameters.optimizers),
        "names": [(slot.parameter, slot.name) for slot in slots],
        # Pickle would find these on the weights, but `deepcopy` leaves a parameter's attributes out.
        "low_bits": [(slot.parameter, kept) for slot in slots if (kept := kept_with(slot.parameter)) is not None],
        "state": {"version": CHECKPOINT_VERSION, "run": draft.run, **draft.state},
    }


def unpickled(step: Any, attributes: dict[str, Any]) -> None:
    """Does what cannot wait for the step's first use. The model and the hooks may not have been unpickled yet."""
    optimizers = []
    if "_pickled" not in attributes:
        attributes["_pickled"] = {name: attributes.pop(name, None) for name in ("_inner", "_rebuild")}
        with suppress(AttributeError):
            optimizers = attributes["_pickled"]["_inner"].parameters.optimizers
    elif (form := attributes["_pickled"])["version"] > VERSION:
        raise CheckpointError("This step was pickled by a later release. Upgrade ampstep.")
    else:
        optimizers = form["optimizers"]
        for weight, kept in form.pop("low_bits"):
            vars(weight).setdefault(ATTRIBUTE, kept)
    vars(step).update(attributes)
    for optimizer in optimizers:
        OptimizerFiles.of(optimizer).newest_step = partial(_weights_of, weakref.ref(step))
        for weight in [each for each in vars(optimizer).get("state", ()) if isinstance(each, Tensor)]:
            show_values(optimizer, Slot("", weight, weight, False))


def _weights_of(reference: Callable[[], Any]) -> Any:
    return None if (step := reference()) is None else step.__parts__().weights


def rebuilt(step: object, form: Mapping[str, Any]) -> tuple[Components, dict[str, Any]]:
    """The components of an unpickled step, and its arguments."""
    form = form if "version" in form else _old_pickles.in_todays_form(step, form["_inner"], form["_rebuild"])
    inner = build(step, **form["arguments"], is_copy=True)
    state, names = form["state"], dict(form["names"])
    own = {slot: names[slot.parameter] for slot in inner.parameters.slots if slot.parameter in names}
    for kind in _SECTIONS:
        inner.checkpointer.section(kind).prepare_load(Saved(state, state["run"], own, False, False))()
    return inner, form["arguments"]
