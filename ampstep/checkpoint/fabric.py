"""Making `fabric.save` keep all of a step on several ranks. By itself it writes only rank 0's state."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch.distributed as dist

from ampstep.compat.torch_internals import loaded
from ampstep.errors import UnsupportedError


def watch_strategy(strategy: Any) -> None:
    is_sharded = any(kind.__name__ == "ModelParallelStrategy" for kind in type(strategy).__mro__)
    stand_ins = (
        {"save_checkpoint": _refusing, "load_checkpoint": _refusing} if is_sharded else {"save_checkpoint": _gathering}
    )
    for name in stand_ins.keys() - vars(strategy).keys():
        vars(strategy)[name] = partial(stand_ins[name], getattr(strategy, name))


def _steps_in(state: object) -> dict[str, Any]:
    items = state.items() if isinstance(state, Mapping) else ()
    return {key: each for key, each in items if isinstance(each, loaded("ampstep.step", "OptimizerStep"))}


def _refusing(method: Callable[..., Any], path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
    if _steps_in(state):
        raise UnsupportedError(
            "Under ModelParallelStrategy, Fabric would keep only rank 0's shards of the step. Give it the optimizer in "
            "the step's place, or use torch.distributed.checkpoint's save and load on {'model': model, 'step': step}."
        )
    return method(path, state, *args, **kwargs)


def _gathering(save: Callable[..., Any], path: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    """In mid-window each rank has gradients of its own. `fabric.save` is a collective, so rank 0 can fetch them."""
    states = {key: step.state_dict() for key, step in _steps_in(state).items() if step.pending}
    for windows in (each["rank_windows"] for each in states.values() if "rank_windows" in each):
        gathered: list[Any] = [{}] * dist.get_world_size()
        dist.gather_object(windows, gathered if dist.get_rank() == 0 else None)
        for each in gathered:
            windows.update(each)
    return save(path, {**state, **states}, *args, **kwargs)
