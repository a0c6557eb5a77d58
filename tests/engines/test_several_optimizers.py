"""Each optimizer of a step gets the fastest engine that can serve it."""

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adagrad, Adamax, AdamW, RMSprop, SparseAdam

from ampstep import ClipNorm, OptimizerStep
from ampstep.engines.torch import engine as torch_engine
from tests.engines.twin import serves
from tests.support import gradient, make_step, parameter, poisoned, weights


def exact(shape):
    return torch.randint(-8, 9, shape) / 8


def follow_plain_torch(kinds, mode, engine, clip):
    """One parameter for each optimizer. The second is idle in one update, and one window is skipped."""
    starts = [exact((4, 3)) for _ in kinds]
    ours, plain = [parameter(start, mode) for start in starts], [parameter(start) for start in starts]
    optimizers, references = ([kind([p], lr=0.1) for kind, p in zip(kinds, ps, strict=True)] for ps in (ours, plain))
    step = make_step(optimizers, mode=mode, engine=engine, clip=clip, accumulation_steps=2)
    for window in range(6):
        used = [index for index in range(len(kinds)) if (window, index) != (2, 1)]
        for _ in range(2):
            gradients = {index: exact((4, 3)) * (index + 1) for index in used}
            loss = sum(gradient(ours[index], g) for index, g in gradients.items())
            result = step(poisoned(loss, ours[-1]) if window == 4 else loss)
            sum(gradient(plain[index], g / 2) for index, g in gradients.items()).backward()
        assert result.updated == (window != 4)
        for members in [[p] for p in plain] if clip.per_group else [plain]:
            nn.utils.clip_grad_norm_(members, clip.max_norm)
        for reference in references:
            if result.updated:
                reference.step()
            reference.zero_grad()
    # Muon works in bf16, so a last bit of the clip factor can show.
    tolerance = 2e-3 if any(kind.__name__ == "Muon" for kind in kinds) else 2e-6
    torch.testing.assert_close(weights(step), [p.detach() for p in plain], rtol=0, atol=tolerance)
    return step


@pytest.fixture
def own_steps(monkeypatch):
    """The classes of the optimizers that were left to run their own `step()`."""
    ran, apply = set(), torch_engine.apply
    monkeypatch.setattr(torch_engine, "apply", lambda update: (ran.update(map(type, update.optimizers)), apply(update)))
    return ran


@pytest.fixture
def measured_by_torch(monkeypatch):
    seen, measure = [], torch_engine.measure

    def watched(gradients, peaks):
        seen.extend(slot.name for slot in gradients.slots)
        return measure(gradients, peaks)

    monkeypatch.setattr(torch_engine, "measure", watched)
    monkeypatch.setattr(torch_engine, "merge", lambda *_: seen.append("merge"))
    return seen


@pytest.mark.all_engines
@pytest.mark.every_case
@pytest.mark.parametrize("per_group", [False, True])
@pytest.mark.parametrize("mode", ["fp32", "fp16-master"])
def test_optimizers_with_different_rules(mode, engine, per_group):
    kinds = [kind for kind in (AdamW, RMSprop, SGD, Adagrad) if serves(engine, kind)]
    step = follow_plain_torch(kinds, mode, engine, ClipNorm(2.0, per_group=per_group))
    assert step.engine == engine


@pytest.mark.cpu_only
class TestAuto:
    @pytest.fixture(autouse=True)
    def _needs_numba(self):
        pytest.importorskip("numba")

    @pytest.mark.parametrize("other", ["Muon", "Adamax"])
    @pytest.mark.parametrize("other_first", [False, True])
    def test_adamw_stays_fast_beside_another(self, mode, other, other_first, own_steps, measured_by_torch):
        if not hasattr(torch.optim, other):
            pytest.skip(f"this torch has no {other}")
        kinds = [getattr(torch.optim, other), AdamW][:: 1 if other_first else -1]
        step = follow_plain_torch(kinds, mode, "auto", ClipNorm(2.0))
        assert own_steps == {getattr(torch.optim, other)} and measured_by_torch == []
        assert step.engine == "numba" and f"{other} runs on torch" in repr(step)

    @pytest.mark.parametrize("kind", [Adamax, LBFGS])
    def test_any_optimizer_is_measured_and_summed_by_the_kernels(self, kind, measured_by_torch):
        p = parameter([1.0, 1.0], "bf16-master")
        step = OptimizerStep(kind([p], lr=0.1), accumulation_steps=1 if kind is LBFGS else 2)
        results = [step(lambda: gradient(p, [3, 4])) for _ in range(2)]
        assert (results[1].grad_norm, step.engine, measured_by_torch) == (5, "torch", [])

    @pytest.mark.parametrize("clip", [ClipNorm(1.3), ClipNorm(1.2, float("inf"))], ids=["2", "inf"])
    def test_a_sparse_gradient_slows_down_no_other(self, clip, own_steps, measured_by_torch):
        table, p = nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True), parameter([0.0, 0.0])
        step = OptimizerStep([SparseAdam(table.parameters()), SGD([p], lr=1)], clip=clip)
        result = step(12 * table(torch.tensor([1])).sum() + gradient(p, [3, 4]))
        assert result.grad_norm == pytest.approx(13) and p.tolist() == pytest.approx([-0.3, -0.4])
        assert (own_steps, measured_by_torch) == ({SparseAdam}, ["group0.param0"])

    def test_gradients_that_share_memory_across_engines(self):
        a, b = parameter(torch.zeros(2, 2)), parameter(torch.zeros(2, 2))
        subclass = type("Plain", (SGD,), {})
        step = OptimizerStep([subclass([a], lr=1), SGD([b], lr=1)], loss_scale=8.0)
        step(gradient(a.view(-1) + b.view(-1), 1))
        assert torch.cat([a, b]).unique().tolist() == [-1]

    def test_a_hook_on_one_optimizer_sees_and_edits_the_gradients_of_all(self):
        a, b = parameter([0.0]), parameter([0.0])
        first = SGD([a], lr=1)
        first.register_step_pre_hook(lambda *_: b.grad.mul_(2) and None)
        OptimizerStep([first, SGD([b], lr=1)])(gradient(a, 1) + gradient(b, 1))
        assert (a.item(), b.item()) == (-1, -2)


@pytest.mark.all_engines
def test_gradients_that_share_memory_across_optimizers(engine):
    a, b = parameter(torch.zeros(2, 2)), parameter(torch.zeros(2, 2))
    step = OptimizerStep([SGD([a], lr=1), SGD([b], lr=1)], loss_scale=8.0, engine=engine)
    for _ in range(3):
        step(gradient(a.view(-1) + b.view(-1), 1))
    assert torch.cat([a, b]).unique().tolist() == [-3]
