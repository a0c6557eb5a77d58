"""The interface between the pipeline and a way of clipping."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ampstep.gradients.norms import NORM_EPSILON, NormLimit, Norms
from ampstep.weights.parameters import Slot

ClipFunction = Callable[[list[Tensor]], object]


@dataclass(slots=True)
class Clipping:
    """What to do to the true gradient."""

    factors: Sequence[float] | None = None
    """A factor for each parameter group."""
    limit: float | None = None
    function: ClipFunction | None = None
    """The user's function, to be called with the parameters whose `.grad` it may edit."""
    clipped: bool = False
    skip: bool = False


NO_CLIPPING = Clipping()


class Clipper(ABC):
    """Turns a window's norms into a `Clipping`. It never touches a tensor."""

    norm_type: float | None = None
    """The norm that the first pass must measure besides L2."""
    complex_as_pairs = False
    """Whether the largest magnitude is that of real and imaginary parts, rather than the modulus."""

    @property
    def norm_limit(self) -> NormLimit | None:
        """The limit on the norm, if clipping to it is all that this clipper does. A device can then clip by itself."""
        return None

    @abstractmethod
    def describe(self) -> str:
        """A text with all that the clipper's decisions depend on, for the ranks to compare."""

    @abstractmethod
    def decide(self, norms: Norms, slots: Sequence[Slot], groups: int) -> Clipping:
        """How to clip this window. It must change no state, since the update may yet fail."""

    def observe(self, norm: float) -> None:
        """Learns from a finite window that was applied, or skipped as a spike."""


def norm_factor(max_norm: float, norm: float) -> float:
    """The formula of `torch.nn.utils.clip_grad_norm_`."""
    return min(1.0, max_norm / (norm + NORM_EPSILON)) if norm else 1.0
