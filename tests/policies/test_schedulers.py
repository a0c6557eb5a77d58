import pytest
import torch

from tests.support import gradient, make_step, parameter, poisoned


@pytest.mark.filterwarnings("error")
def test_schedulers_advance_once_per_applied_update(mode, engine):
    p, counts = parameter([0.0], mode), []
    optimizer = torch.optim.SGD([p], lr=1)
    halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = make_step(optimizer, mode=mode, engine=engine, accumulation_steps=2, scheduler=[halving, counts.append])
    for bad in (True, False, True, False, False):
        step(poisoned(gradient(p, 1), p) if bad else gradient(p, 1))
        step(gradient(p, 1))
    assert (counts, p.item(), step.engine) == ([1, 2, 3], -1.75, engine)


def test_a_schedule_of_momentum_reaches_the_engine(engine):
    p, plain = parameter([1.0]), parameter([1.0])
    optimizer, reference = torch.optim.AdamW([p]), torch.optim.AdamW([plain])
    schedule, plain_schedule = (torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 10) for o in (optimizer, reference))
    step = make_step(optimizer, mode="fp32", engine=engine, scheduler=schedule)
    for g in range(-4, 5):
        step(gradient(p, g))
        plain.grad = torch.tensor([float(g)])
        reference.step()
        plain_schedule.step()
    torch.testing.assert_close(p, plain)
