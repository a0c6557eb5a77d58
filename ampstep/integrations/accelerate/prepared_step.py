"""What a step does while Accelerate saves and loads its optimizer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch.optim import Optimizer

from ampstep.errors import CheckpointError
from ampstep.integrations.driven_step import DrivenStep


class PreparedStep(DrivenStep):
    """Under FSDP, torch lets an optimizer without state make an update of zeros, to have state to save or load into."""

    @contextmanager
    def while_saved(self, folder: Path) -> Iterator[None]:
        without_state = [each for each in self._inner.parameters.optimizers if not each.state]
        try:
            with self.saving_in(folder):
                yield
        finally:
            for optimizer in without_state:  # Otherwise Adam would count the update of zeros as its first.
                optimizer.state.clear()

    def check_loadable(self) -> None:
        self._check_free("load_state()", CheckpointError)

    @contextmanager
    def while_loaded(self, has_masters: bool) -> Iterator[None]:
        """If the checkpoint has no masters, its weights replace the whole masters, with all the bits that they have."""
        self.discard()
        with ExitStack() as stack:
            if not has_masters:
                stack.enter_context(self.fp32_weights())
            if self.saves_collectively:
                stack.enter_context(self.saving_in(None))  # torch loads into a `state_dict()`, which is to be small.
                for optimizer in self._inner.parameters.optimizers:
                    stack.enter_context(optimizer.register_step_post_hook(_take_the_steps_format))
            yield


def _take_the_steps_format(optimizer: Optimizer, *_: object) -> None:
    """The update of zeros makes state in the weights' dtype, which would round what is loaded into it."""
    optimizer.load_state_dict(optimizer.state_dict())
