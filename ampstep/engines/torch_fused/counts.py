"""Step counts as torch's fused kernels want them: on the parameters' device, and advanced beforehand."""

import numpy as np
import torch
from torch import Tensor

from ampstep.engines.host_steps import HostSteps
from ampstep.engines.plan import Plan
from ampstep.tensors import multi_tensor
from ampstep.tensors.transfers import upload_into
from ampstep.weights.parameters import states_of


class Counts:
    """Gives the kernels copies of the step counts. The optimizer's own advance only when the update is certain."""

    def __init__(self, plan: Plan) -> None:
        steps = [state["step"] for state in states_of(plan.optimizer, plan.weights)]
        self._on_host = HostSteps(plan, np.array([step.is_cpu for step in steps]))
        self._next = torch.empty(len(steps), dtype=torch.float32, device=plan.device)
        self._each = self._next.unbind()
        self._on_device = [step.detach().reshape(()) for step in steps if not step.is_cpu]
        self._their_next = [each for each, step in zip(self._each, steps, strict=True) if not step.is_cpu]

    def next(self) -> tuple[Tensor, ...]:
        upload_into(self._next, torch.from_numpy((self._on_host.read() + 1).astype(np.float32)))
        multi_tensor.add_(self._their_next, self._on_device)
        return self._each

    def advance(self) -> None:
        self._on_host.advance()
        multi_tensor.increment_(self._on_device)
