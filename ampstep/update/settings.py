"""The step's arguments and progress, as the ranks compare them."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch.optim.lr_scheduler import LRScheduler

from ampstep.compat import frameworks
from ampstep.distributed.comparison import Topic
from ampstep.gradients.step_state import StepState
from ampstep.hooks.assert_trained import AssertTrained
from ampstep.hooks.calling import HookList
from ampstep.policies.clipper import Clipper
from ampstep.policies.loss_scale import Scale
from ampstep.policies.schedulers import Schedulers
from ampstep.policies.skipping import SkipPolicy
from ampstep.update.agreement import as_setting


@dataclass(eq=False)
class StepSettings:
    """The settings that all ranks must share. `arguments` has those arguments of the constructor that never change."""

    arguments: Mapping[str, object]
    state: StepState
    scale: Scale
    skips: SkipPolicy
    clipper: Clipper
    schedulers: Schedulers
    hooks: HookList

    def topics(self) -> list[Topic]:
        progress = {
            "the number of updates": self.skips.updates,
            "the number of skips in a row": self.skips.skips_in_a_row,
            "the number of micro-batches in the open window": self.state.window.pending,
        }
        arguments = {
            **self.arguments,
            "accumulation_steps": self.state.accumulation_steps,
            "loss_scale": self.scale.describe(),
            "max_grad_norm or clip": self.clipper.describe(),
            "scheduler": self._schedulers(),
        }
        hooks = {
            "hooks with before_update": "some" if self.hooks.before_update else "none",
            "hooks of the class AssertTrained": sum(isinstance(hook, AssertTrained) for hook in self.hooks.all),
        }
        return [
            Topic(progress, "Load the same checkpoint on every rank."),
            Topic(arguments, "Build the step with the same arguments on every rank."),
            Topic(hooks, "Such a hook makes the ranks communicate. Give it to all, and let it look at its rank."),
        ]

    def _schedulers(self) -> list[str]:
        """Describes the schedulers, and torch's own with their numbers. Others' effects show in each update's rate."""
        found = []
        for each in map(frameworks.bare_scheduler, self.schedulers.all):
            if isinstance(each, LRScheduler):
                is_torchs = type(each).__module__ == LRScheduler.__module__
                numbers = {name: v for name, v in vars(each).items() if is_torchs and type(v) in (int, float)}
                listed = ", ".join(f"{name}={as_setting(numbers[name])}" for name in sorted(numbers) if name[0] != "_")
                found.append(f"{type(each).__name__}({listed})")
        return sorted(found)
