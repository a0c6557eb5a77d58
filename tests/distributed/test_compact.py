"""Compact storage on several ranks."""

import pytest
import torch

from ampstep import Compact, Hook, OptimizerStep
from tests.distributed.support import Vector, all_wrappers, as_lists, both_wrappers, logged, on, vector_step, wrap
from tests.distributed.test_checkpoints import Job
from tests.distributed.test_communication import recorded
from tests.support import assert_same, through_a_file, whole


def job(kind, bits, seed=0, engine="auto"):
    return Job(kind, "bf16-master", engine, seed, storage=bits and Compact(*bits))


def exact(job):
    states = job.optimizer.state_dict()["state"].values()
    moments = [whole(state[key]).cpu() for state in states for key in ("exp_avg", "exp_avg_sq")]
    with job.step.fp32_weights():
        return as_lists(each.flatten() for each in [*map(whole, job.model.parameters()), *moments])


@all_wrappers
@pytest.mark.parametrize("bits", [(32, 32), (16, 16), (24, 8)], ids=str)
def test_replicas_stay_identical_and_close_to_the_default_storage(wrapper, bits, engine):
    found, expected = (exact(job(wrapper, each, engine=engine).train(0, 8)) for each in (bits, None))
    for ours, theirs in zip(found[:10], expected, strict=False):
        assert ours == pytest.approx(theirs, abs={32: 1e-4, 16: 0.02, 24: 0.006}[bits[0]])
    return found


@pytest.mark.parametrize("kind", [on(2, "ddp"), on(2, "fsdp"), on(4, "fsdp+tp")])
@pytest.mark.parametrize("bits", [(32, 16), (16, 16), (24, 8)], ids=str)
def test_resume_is_exact(kind, bits, tmp_path):
    straight = job(kind, bits).train(0, 6)
    straight.save(tmp_path)
    resumed = [job(kind, bits, seed=1).load(tmp_path), job(kind, bits, seed=1).train(0, 2).load(tmp_path)]
    straight.train(6, 10)
    for each in resumed:
        assert_same([exact(each.train(6, 10)), each.outcome()], [exact(straight), straight.outcome()])


@pytest.mark.parametrize("kind", [on(2, "ddp"), on(2, "fsdp"), on(4, "hsdp")])
def test_all_ranks_have_one_salt_which_follows_each_shard(kind):
    salts = []
    for edited in (None, 0, 7):
        model = Vector(8, "bf16-master")
        model.p.data[[] if edited is None else [edited]] = 1
        model = wrap(model, kind)
        step = OptimizerStep(torch.optim.SGD(model.parameters()), model, storage=Compact(16, 16))
        step(model(torch.ones(8)))
        salts.append(step.state_dict()["run"][1]["salt"])
    assert len(set(salts)) == 3
    return salts


@both_wrappers
def test_the_salt_takes_one_collective_in_the_first_update(wrapper):
    def collectives(storage):
        model, step = vector_step(wrapper, 8, "bf16-master", storage=storage, engine="torch")
        return [len(recorded(lambda: step(model(torch.ones(8))))) for _ in range(3)]

    first, *later = collectives(None)
    assert collectives(Compact(16, 16)) == [first + 1, *later]


@both_wrappers
def test_a_checkpoint_from_before_the_first_update_resumes_exactly(wrapper, tmp_path):
    straight = job(wrapper, (16, 16))
    straight.save(tmp_path)
    assert_same(exact(job(wrapper, (16, 16), seed=1).load(tmp_path).train(0, 4)), exact(straight.train(0, 4)))


@both_wrappers
@pytest.mark.parametrize("bits", [None, (32, 16)], ids=str)
@pytest.mark.parametrize("loads_model", [False, True])
def test_each_ranks_own_state_recognises_its_weights(wrapper, bits, loads_model):
    saved, resumed = job(wrapper, bits).train(0, 6), job(wrapper, bits, seed=1)
    saved.step.flush()
    resumed.step.load_state_dict(saved.step.state_dict())
    if loads_model:
        resumed.model.load_state_dict(saved.model.state_dict())
        assert exact(resumed) == exact(saved)
    with logged() as messages:
        resumed.train(6, 10)
    assert sum("Was the model loaded?" in message for message in messages) == (not loads_model)


def train_and_save(kind, bits, folder):
    trained = job(kind, bits).train(0, 6)
    trained.save(folder)
    return exact(trained)


def load_and_train(kind, bits, folder):
    resumed = job(kind, bits, seed=1).load(folder)
    return exact(resumed), resumed.train(6, 8).step.updates


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("saved", "loaded"), [((24, 8), (24, 8)), ((32, 16), None), (None, (32, 32))], ids=str)
@pytest.mark.parametrize(
    ("saved_as", "kind", "size"), [("fsdp", "none", 0), ("fsdp", "fsdp", 4), ("ddp", "fsdp", 4), ("fsdp", "fsdp+tp", 4)]
)
@pytest.mark.full
def test_resharding_and_changing_the_storage(pool, tmp_path, saved, loaded, saved_as, kind, size):
    expected = pool(2).run(train_and_save, kind=saved_as, bits=saved, folder=tmp_path)[0]
    arguments = {"kind": kind, "bits": loaded, "folder": tmp_path}
    for found, updates in pool(size).run(load_and_train, **arguments) if size else [load_and_train(**arguments)]:
        assert updates == 3
        for ours, theirs in zip(found, expected, strict=True):
            # In other blocks, an 8-bit value may be out of reach.
            assert ours == pytest.approx(theirs, rel=0, abs=2**-15 * max(map(abs, theirs)) if saved == (24, 8) else 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("bits", [(32, 8), (24, 8)], ids=str)
def test_a_checkpoint_of_one_process_is_sharded_as_it_loads(bits):
    single = job("none", bits).train(0, 6)
    state, sharded = through_a_file(single.step.state_dict()), job("none", bits, seed=1)
    sharded.model.load_state_dict(single.model.state_dict())
    sharded = Job("fsdp", "bf16-master", model=sharded.model, storage=Compact(*bits))
    sharded.step.load_state_dict(state)
    assert_same(exact(sharded), exact(single))


class Halving(Hook):
    def before_update(self, step):
        for _, p in step.named_parameters():
            p.grad.div_(2)


@both_wrappers
@pytest.mark.parametrize("hooks", [[], [Halving()]], ids=["plain", "hook"])
def test_a_large_gradient_is_summed_in_fp32_over_micro_batches_and_ranks(wrapper, hooks):
    model, step = vector_step(wrapper, 2**15, "bf16-master", accumulation_steps=2, storage=Compact(32, 16), hooks=hooks)
    for size in (1.0, 2.0**-12) * 2:
        step(model(torch.full((2**15,), size * (1 + 2 * torch.distributed.get_rank()))))
    with step.fp32_weights():
        assert whole(model.module.p if wrapper == "ddp" else model.p).unique().item() == -(2 + 2.0**-11) / 2 ** len(
            hooks
        )


@pytest.mark.ranks(2)
def test_a_ddp_that_the_step_was_not_given_still_finds_large_gradients():
    model = wrap(Vector(2**15, "bf16-master"), "ddp")
    step = OptimizerStep(torch.optim.SGD(model.parameters(), lr=1.0), accumulation_steps=2)
    for _ in range(2):
        step(model(torch.full((2**15,), 1.0 + 2 * torch.distributed.get_rank())))
    assert model.module.p.unique().tolist() == [-2]
