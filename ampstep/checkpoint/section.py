"""The interface between a checkpoint and the pieces that it is made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ampstep.checkpoint.outline import snapshot
from ampstep.compat.torch_internals import local
from ampstep.weights.parameters import Slot


@dataclass(slots=True)
class Draft:
    """A checkpoint that is being written."""

    is_template: bool
    """Whether the state has room for an open window, for `torch.distributed.checkpoint` to load into."""
    has_optimizer_state: bool = True
    """Whether the optimizers' state is saved. A framework's checkpoint has that state already."""
    has_window: bool = True
    """Whether the open window is saved. If only one rank's state is kept, it cannot hold the windows of all ranks."""
    is_written_at_once: bool = False
    """Whether the state is written to a file before training goes on, so that it may share memory with the step."""
    run: dict[str, Any] = field(default_factory=dict)
    """The fields of `state["run"]`, which are sealed at the end."""
    state: dict[str, Any] = field(default_factory=dict)

    @property
    def is_fresh(self) -> bool:
        """Whether the step has yet to update. Its compact tensors are then `Template`s, which can load any storage."""
        return bool(self.run["updates"] == 0)

    def on_cpu(self, tensor: Tensor) -> Tensor:
        """`tensor` as the checkpoint is to hold it."""
        return tensor.detach() if self.is_written_at_once and local(tensor).is_cpu else snapshot(tensor)


@dataclass(slots=True)
class Saved:
    """A checkpoint whose parameters have been matched with the step's."""

    state: Mapping[str, Any]
    run: Mapping[str, Any]
    names: Mapping[Slot, str]
    """The name that each of the step's slots has in the checkpoint."""
    strict: bool
    has_optimizer_state: bool


class Section(ABC):
    """Saves one part of a step's state, and loads it in two stages so that a refusal changes nothing."""

    @abstractmethod
    def save(self, draft: Draft) -> None: ...

    @abstractmethod
    def prepare_load(self, saved: Saved) -> Callable[[], None]:
        """Checks all that it can, and returns the action that loads it."""
