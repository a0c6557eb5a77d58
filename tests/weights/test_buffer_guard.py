"""A skip leaves no buffer non-finite, and costs a model nothing for the buffers that never change."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import NonFiniteError, OptimizerStep, RestoreBuffers
from tests.memory import Alive
from tests.support import assert_same, make_step, poisoned, through_a_file, weight_dtype


class Codebook(nn.Module):
    """Follows its inputs in a buffer, written in one of the ways that such code has."""

    def __init__(self, how="in place", rows=1):
        super().__init__()
        self.how = how
        self.register_buffer("mean", torch.zeros(rows, 2))

    def forward(self, x):
        if self.training and self.how == "assigned":
            self.mean = 0.5 * self.mean + x.detach().mean(0)
        elif self.training:
            (self.mean.data if self.how == "data" else self.mean).mul_(0.5).add_(x.detach().mean(0))
        return x


class Job:
    def __init__(self, mode="fp16", last=None, **options):
        torch.manual_seed(0)
        layers = nn.BatchNorm1d(2), nn.Linear(2, 2).to(weight_dtype(mode)), last or nn.BatchNorm1d(2)
        self.model = nn.Sequential(*layers)
        self.step = make_step(SGD(self.model.parameters(), lr=0.01), self.model, mode=mode, **options)

    def loss(self, overflows=False):
        x = torch.tensor([[1.0, 2.0], [3.0, 5.0], [0.0, -1.0]])
        with self.step.autocast():
            hidden = self.model[1](self.model[0](x))
            return self.model[2](hidden * (torch.inf if overflows else 1)).float()[0].sum()

    def state(self):
        return copy.deepcopy(dict(self.model.named_buffers()))


@pytest.mark.parametrize("updates_before", [0, 2])
@pytest.mark.parametrize("window", [1, 3])
def test_an_overflow_before_a_batch_norm(mode, updates_before, window):
    job = Job(mode, accumulation_steps=window)
    for _ in range(updates_before * window):
        job.step(job.loss())
    before = job.state()
    assert [job.step(job.loss(overflows=index == window // 2)) for index in range(window)][-1].skipped
    assert_same(job.state(), before)


@pytest.mark.parametrize("how", ["in place", "data", "assigned"])
@pytest.mark.parametrize("updates_before", [0, 3])
def test_any_other_buffer_that_training_changes(how, updates_before):
    job = Job(last=Codebook(how))
    nn.init.constant_(job.model[1].bias, 1.0)
    for _ in range(updates_before):
        job.step(job.loss())
    before = job.state()
    assert job.step(job.loss(overflows=True)).skipped
    assert_same(job.state(), before)


@pytest.mark.parametrize("end", ["weight 0", "discard"])
def test_a_batch_that_causes_no_skip(end):
    job = Job(accumulation_steps=2)
    before = job.state()
    job.step(job.loss(overflows=True), weight=0)
    job.step(job.loss()) if end == "weight 0" else job.step.discard()
    assert job.step.updates == (end == "weight 0")
    assert_same(job.state(), before)


def test_an_overflow_in_the_backward_pass_leaves_the_statistics_as_a_grad_scaler_does():
    job = Job()
    loss, after_forward = job.loss(), job.state()
    assert job.step(poisoned(loss, job.model[1].weight)).skipped
    assert_same(job.state(), after_forward)


@pytest.mark.parametrize("edit", ["in place", "load", "mask"])
@pytest.mark.parametrize("overflows", [False, True])
def test_what_the_user_has_written_stays(edit, overflows, caplog):
    job = Job()
    job.step(job.loss())
    if edit == "load":
        job.model.load_state_dict(job.model.state_dict() | {"2.running_mean": torch.full((2,), 7.0)})
    else:
        job.model[2].running_mean.fill_(7.0 if edit == "in place" else -torch.inf)
    before = job.state()
    loss = job.loss(overflows)
    expected = before if overflows else job.state()
    assert job.step(poisoned(loss, job.model[1].weight)).skipped
    assert_same(job.state(), expected)


def test_a_validation_pass_in_mid_window_changes_nothing():
    def run(validates):
        job = Job(accumulation_steps=2)
        for index in range(6):
            job.step(job.loss(overflows=index == 3))
            if validates:
                with torch.no_grad():
                    job.model.eval()
                    job.loss()
                    job.model.train()
        return job.model.state_dict()

    assert_same(run(True), run(False))


@pytest.mark.parametrize("order", [("model", "step"), ("step", "model")])
def test_a_resume_in_mid_window_goes_back_to_where_that_began(order):
    first, second = Job(accumulation_steps=2), Job(accumulation_steps=2)
    for _ in range(3):
        first.step(first.loss())
    for name in order:
        getattr(second, name).load_state_dict(through_a_file(getattr(first, name).state_dict()))
    assert all(job.step(job.loss(overflows=True)).skipped for job in (first, second))
    assert_same(second.state(), first.state())


@pytest.mark.parametrize("kind", ["quantised", "beside frozen weights", "large", "constant"])
def test_a_base_that_never_changes_gets_no_copy(kind):
    base, size = nn.Module(), 2**21 if kind == "large" else 2**16
    base.register_buffer("scales", torch.ones(size))
    if kind == "quantised":
        base.register_buffer("codes", torch.zeros(size, 2, dtype=torch.int32))
    elif kind == "beside frozen weights":
        base.weight = nn.Parameter(torch.ones(2), requires_grad=False)
    model = nn.ModuleList([base, head := nn.Linear(2, 1)])
    with Alive(size) as alive:
        step = OptimizerStep(SGD(head.parameters(), lr=0.1), model, engine="torch")
        for _ in range(2):
            step(head(torch.ones(2)).sum())
    assert (alive.total if kind == "constant" else alive.peak) < size


@pytest.mark.parametrize("how", ["in place", "data"])
def test_a_large_buffer_without_a_copy_is_an_error_with_the_fix(how):
    job = Job(last=Codebook(how, rows=2**20))
    with pytest.raises(NonFiniteError, match="2.mean.*RestoreBuffers"):
        job.step(job.loss(overflows=True))
    job = Job(last=Codebook(how, rows=2**20), hooks=[RestoreBuffers()])
    assert job.step(job.loss(overflows=True)).skipped and job.model[2].mean.isfinite().all()
