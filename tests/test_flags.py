"""The constructor's boolean arguments."""

import numpy as np
import pytest
import torch

from ampstep import OptimizerStep


def build(**options):
    weight = torch.nn.Parameter(torch.zeros(1))
    return weight, OptimizerStep(torch.optim.SGD([weight], lr=1.0), engine="torch", **options)


@pytest.mark.every_case
@pytest.mark.parametrize("name", ["cuda_sync", "reevaluate"])
@pytest.mark.parametrize("value", ["no", "", 2, [False]], ids=repr)
def test_what_is_no_bool_is_refused(name, value):
    with pytest.raises(TypeError, match=f"{name} must be True or False.*Pass {name}="):
        build(**{name: value})


@pytest.mark.parametrize("value", [None, 0, 1, np.True_, np.False_], ids=repr)
def test_what_stands_for_a_bool_keeps_its_meaning(value):
    weight, step = build(cuda_sync=value, reevaluate=value)
    if value:
        with pytest.raises(TypeError, match="needs a closure"):
            step(weight.sum())
    assert step(weight.sum).updated and weight.item() == -1
