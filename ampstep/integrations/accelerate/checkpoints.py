"""Adding a file for each step to the folder of `save_state`.

`register_for_checkpointing` would not do: a script that registers other objects than the saved ones cannot load.
"""

import copy
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch.optim import Optimizer

from ampstep._log import Log
from ampstep.checkpoint.checkpointer import checked_run
from ampstep.compat import frameworks
from ampstep.integrations.driven_step import DrivenStep
from ampstep.integrations.files import announce_step_file, read_step_file, unmap, write_step_file
from ampstep.integrations.patching import intercepted
from ampstep.tensors.tables import BF16
from ampstep.weights.optimizer_files import without_masters

_ATTRIBUTE = "_ampstep_checkpoints"

Folder = str | os.PathLike[str] | None


class Checkpoints:
    """Stands in for one accelerator's `save_state`, `load_state` and `free_memory`.

    Accelerate's hooks do not reach far enough. Under FSDP they come after the optimizer, and none comes after a load.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator, self._log = accelerator, Log()
        self._steps: dict[int, DrivenStep] = {}
        """Each step under the number of its first optimizer, which is in the names of both their files."""
        for name in ("save_state", "load_state", "free_memory"):
            original = getattr(accelerator, name)
            setattr(accelerator, name, update_wrapper(partial(getattr(self, name), original), original))

    @staticmethod
    def of(accelerator: Accelerator) -> "Checkpoints":
        if _ATTRIBUTE not in vars(accelerator):
            vars(accelerator)[_ATTRIBUTE] = Checkpoints(accelerator)
        found: Checkpoints = vars(accelerator)[_ATTRIBUTE]
        return found

    def add(self, step: DrivenStep, optimizer: Optimizer) -> None:
        self._steps[frameworks.prepared_optimizers(self._accelerator).index(optimizer)] = step

    def free_memory(self, free: Callable[..., Any], *objects: Any) -> Any:
        self._steps.clear()
        return free(*objects)

    def save_state(self, save: Callable[..., Any], output_dir: Folder = None, *args: Any, **kwargs: Any) -> Any:
        """Only FSDP makes this a collective. Under DDP many scripts call it on the main process alone."""
        accelerator, project = self._accelerator, self._accelerator.project_configuration
        place = accelerator.project_dir if project.automatic_checkpoint_naming else output_dir
        if place is None:
            return save(output_dir, *args, **kwargs)  # Accelerate refuses this.
        is_sharded = any(step.saves_collectively for step in self._steps.values())
        on_each_node = project.save_on_each_node and not is_sharded
        writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
        with ExitStack() as stack:
            states = {}
            for number, step in self._steps.items():
                self._warn_of_open_window(step)
                stack.enter_context(step.saving_in(place))
                if writes or is_sharded:
                    states[number] = step.state_beside_optimizer()
                if writes and project.automatic_checkpoint_naming:
                    # Accelerate refuses to number a folder that exists, so this must wait until it has made it.
                    numbered = Path(place, "checkpoints", f"checkpoint_{accelerator.save_iteration}")
                    announce = partial(_announce_first, numbered, number)
                    stack.enter_context(intercepted(step.optimizers[0], "state_dict", announce))
                elif writes:
                    announce_step_file(Path(place), number)
            folder = save(output_dir, *args, **kwargs)
            for number, state in states.items() if writes else ():
                write_step_file(state, folder, number)
        if is_sharded:
            accelerator.wait_for_everyone()
        return folder

    def _warn_of_open_window(self, step: DrivenStep) -> None:
        if step.pending and self._accelerator.num_processes > 1:
            self._log.warn_once(
                "open window",
                f"save_state was called in mid-window on several ranks, so the checkpoint lacks {step.pending} "
                "micro-batch(es). Save when step(loss) has returned an update, or call step.flush() first.",
            )

    def load_state(
        self,
        load: Callable[..., Any],
        input_dir: Folder = None,
        load_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        folder = self._folder_to_load(input_dir)
        if folder is None or not self._steps:
            return load(input_dir, load_kwargs, **kwargs)
        for step in self._steps.values():
            step.check_loadable()
        states = {step: read_step_file(folder, number) for number, step in self._steps.items()}
        with ExitStack() as stack:
            for step, state in states.items():
                step.start_anew()
                # Shards are loaded into a `state_dict()`. The model's must hold an fp32 run's, and the other be small.
                if step.saves_collectively:
                    stack.enter_context(without_masters(step.optimizers, BF16))
                    if state is None or not checked_run(state)["precision"].endswith("master"):
                        stack.enter_context(step.fp32_weights())
            # The optimizer's file is mapped, and goes to the device one tensor at a time in the step's own format.
            for each in frameworks.prepared_optimizers(self._accelerator):
                stack.enter_context(intercepted(each, "load_state_dict", partial(_load_unmapped, each)))
            for each in frameworks.prepared_schedulers_and_loaders(self._accelerator):
                if hasattr(each, "load_state_dict"):
                    stack.enter_context(intercepted(each, "load_state_dict", _load_a_copy))
            result = load(str(folder), {"mmap": True, **(load_kwargs or {})}, **{"map_location": "cpu", **kwargs})
        for step, state in states.items():
            if state is not None:
                step.load_beside_optimizer(state)
        return result

    def _folder_to_load(self, input_dir: Folder) -> Path | None:
        """The folder that `load_state` means, or `None` if there is none and Accelerate is going to say so."""
        if input_dir is not None:
            return folder if (folder := Path(input_dir).expanduser()).is_dir() else None
        if not self._accelerator.project_configuration.automatic_checkpoint_naming:
            return None
        folders = Path(self._accelerator.project_dir, "checkpoints").glob("*")
        numbered = {int(found[0]): each for each in folders if (found := re.search(r"\d+", each.name))}
        return numbered[max(numbered)] if numbered else None


def _announce_first(folder: Path, number: int, state_dict: Callable[[], Any]) -> Any:
    announce_step_file(folder, number)
    return state_dict()


def _load_unmapped(optimizer: Optimizer, load: Callable[[Any], None], state_dict: Any) -> None:
    """Loads from a mapped file and keeps no part of it, or saving over that file would crash the run."""
    bare = frameworks.bare_optimizer(optimizer)
    if type(bare).load_state_dict is not Optimizer.load_state_dict:  # It may keep the tensors anywhere.
        load(copy.deepcopy(state_dict))
        return
    load(state_dict)
    unmap([bare.state, bare.param_groups])


def _load_a_copy(load: Callable[[Any], None], state_dict: Any) -> None:
    load(copy.deepcopy(state_dict))
