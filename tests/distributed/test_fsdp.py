"""FSDP2 and tensor parallelism: their options, and what is refused."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn.functional import cross_entropy

from ampstep import LossScale, OptimizerStep, UnsupportedError
from tests.distributed.support import (
    Run,
    Vector,
    batch,
    logged,
    mesh,
    net,
    on,
    sgd,
    vector_step,
    whole_weights,
    wrap,
)
from tests.support import assert_same


@pytest.mark.parametrize("wrapper", [on(2, "fsdp"), on(4, "fsdp"), on(4, "hsdp")])
def test_norm_is_the_global_one(wrapper, mode, engine):
    """On 4 ranks, two shards are empty, or each is held twice."""
    model, step = vector_step(wrapper, 2, mode, engine=engine, max_grad_norm=1.0)
    assert step(model([3, 4])).grad_norm == pytest.approx(5) and step.engine == engine
    assert whole_weights(step)[0].tolist() == pytest.approx([-0.6, -0.8])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
def test_fp16_policy_gets_a_dynamic_scale(engine, reduce_dtype):
    model = wrap(Vector(2, "fp32"), "fsdp", mp_policy=MixedPrecisionPolicy(torch.float16, reduce_dtype))
    step = OptimizerStep(torch.optim.SGD(model.parameters(), lr=1.0), model, engine=engine)
    assert (step.precision, step.loss_scale) == ("fp16", 65536)
    assert step(model(1.5 if dist.get_rank() else 0)).reason == "overflow" and step.loss_scale == 32768
    assert step(model(2.0**-28)).updated  # Without a scale this gradient is 0 in fp16.
    assert whole_weights(step)[0].tolist() == [-(2.0**-28)] * 2


@pytest.mark.parametrize("wrapper", [on(2, "fsdp"), on(4, "hsdp"), on(4, "fsdp+tp")])
@pytest.mark.parametrize(("dtype", "like"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_mixed_precision_policy(wrapper, engine, dtype, like):
    policy, scale = MixedPrecisionPolicy(dtype, torch.float32), LossScale(16.0) if like == "fp16" else None
    run = Run(wrapper, wrap_with={"mp_policy": policy})
    run.step, run.mode = (
        OptimizerStep(run.optimizer, run.model, engine=engine, loss_scale=scale, accumulation_steps=2),
        like,
    )
    return [run.window([0, 1]), run.window([2, 3])]


@pytest.mark.ranks(2)
def test_bf16_shards_accumulate_in_fp32(engine):
    model, step = vector_step("fsdp", 2, "bf16-master", engine=engine, accumulation_steps=2)
    step(model(256))
    step(model(1))
    assert whole_weights(step)[0].tolist() == [-128.5, -128.5]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("option", ["reshard_after_forward", "reshard_after_backward", "placement"])
def test_fsdp_options(mode, engine, option):
    options = {
        "reshard_after_forward": {"reshard_after_forward": False},
        "placement": {"shard_placement_fn": lambda p: Shard(1 if p.ndim == 2 and p.shape[1] % 2 == 0 else 0)},
    }
    run = Run("fsdp", mode, engine=engine, wrap_with=options.get(option), accumulation_steps=2)
    if option == "reshard_after_backward":
        run.model.set_reshard_after_backward(False)
    return [run.window([0, 1]), run.window([2, 3])]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("only_those", [False, True])
def test_ignored_params_are_reduced_by_the_step(mode, engine, only_those):
    if "ignored_params" not in fully_shard.__doc__:
        pytest.skip("this torch has no ignored_params")
    run = Run("none", mode)
    for model in (run.model, run.plain):
        model.requires_grad_(not only_those).head.requires_grad_(True)
    fully_shard(run.model, mesh=mesh("dp"), ignored_params=set(run.model.head.parameters()))
    run.step = OptimizerStep(
        sgd(run.model.parameters()), run.model, precision=mode, loss_scale=16.0, engine=engine, accumulation_steps=2
    )
    run.window([0, 1])
    for index in (2, 3):
        result = run.feed(index) if run.share else run.step(run.loss(index) * math.nan, weight=0)
    return run.check(result, run.plain_update(run.joined([2, 3], [1])))


@pytest.mark.ranks(2)
def test_model_can_be_moved_under_a_living_step(mode, engine, device):
    run = Run("fsdp", mode, engine=engine)
    run.window([0])
    run.model.to(device)
    return run.window([1])


@pytest.mark.ranks(2)
def test_two_steps_on_one_sharded_model_share_their_masters(engine):
    model, first = vector_step("fsdp", 3, "bf16-master", engine=engine)
    second = OptimizerStep(torch.optim.SGD(model.parameters(), lr=1.0), model, engine=engine)
    first(model(256))
    for step in (second, first) * 2:
        step(model(0.25))
    assert whole_weights(first)[0].tolist() == whole_weights(second)[0].tolist() == [-257] * 3


@pytest.mark.ranks(2)
def test_step_is_built_after_a_forward_pass():
    run = Run("fsdp")
    with torch.no_grad():
        run.loss(9)
    run.step = OptimizerStep(run.optimizer, run.model)
    assert list(dict(run.step.named_parameters())) == list(dict(run.plain.named_parameters()))
    return run.window([0])


@pytest.mark.ranks(2)
@pytest.mark.full
def test_compiled_and_checkpointed_blocks():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def make_model(mode):
        model = net(mode)
        model.first, model.up = checkpoint_wrapper(model.first), torch.compile(model.up, backend="aot_eager")
        return model

    torch.compiler.reset()
    run = Run("fsdp", make_model=make_model, accumulation_steps=2)
    assert list(dict(run.step.named_parameters())) == list(dict(net().named_parameters()))
    return run.window([0, 1])


@pytest.mark.ranks(2)
def test_loss_that_is_a_dtensor(engine):
    run = Run("none", make_model=lambda _: net().up)
    parallelize_module(run.model, mesh("tp"), ColwiseParallel(use_local_output=False))
    run.step = OptimizerStep(sgd(run.model.parameters()), run.model, engine=engine, loss_scale=4.0)
    x, classes = batch(1, 0)[:, :5], torch.tensor([1, 7, 4])
    with loss_parallel():
        result = run.step(cross_entropy(run.model(x), classes), weight=3)
    return run.check(result, run.plain_update(x, loss=cross_entropy(run.plain(x), classes)))


@pytest.mark.ranks(2)
def test_gradient_left_as_partial_sums(engine):
    """As for the normalisation layers of sequence parallelism."""
    model = nn.ParameterList([distribute_tensor(torch.zeros(2), mesh("tp"), [Replicate()])])
    step = OptimizerStep(torch.optim.SGD(model.parameters(), lr=1.0), model, engine=engine)
    rows = DTensor.from_local(torch.tensor([[[1.0, 1.0]], [[2.0, 3.0]]][dist.get_rank()]), mesh("tp"), [Shard(0)])
    assert step((rows * model[0]).sum()).grad_norm == 5
    assert whole_weights(step)[0].tolist() == [-3, -4]


@pytest.mark.ranks(2)
def test_another_divide_factor_is_refused():
    method = "set_gradient_divide_factor"
    run = Run("fsdp", accumulation_steps=2)
    run.feed(0)
    (getattr(run.model, method, None) or run.model.set_reduce_scatter_divide_factor)(1.0)
    with pytest.raises(UnsupportedError, match=method):
        run.feed(1)
    with pytest.raises(UnsupportedError, match=method):
        OptimizerStep(run.optimizer, run.model)
    assert run.step.pending == 1
    assert_same(whole_weights(run.step), run.start)


@pytest.mark.ranks(2)
def test_fsdp1_is_refused_with_a_pointer_to_fsdp2():
    model = FullyShardedDataParallel(net(), device_id=torch.get_default_device())
    with pytest.raises(UnsupportedError, match="FSDP1.*fully_shard"):
        OptimizerStep(sgd(model.parameters()), model)


@pytest.mark.ranks(2)
def test_dtensors_need_the_model():
    with pytest.raises(ValueError, match="Pass it as model"):
        OptimizerStep(sgd(wrap(net(), "fsdp").parameters()))


@pytest.mark.ranks(4)
def test_gradients_that_are_not_one_mean_over_the_ranks_are_refused():
    grid, plan = mesh("dp", "tp"), {"up": ColwiseParallel(), "down": RowwiseParallel()}
    forgotten = parallelize_module(net(), grid["tp"], plan)
    for layer in (forgotten.first, forgotten.down):
        fully_shard(layer, mesh=grid["dp"])
    uneven = net()
    fully_shard(uneven.first, mesh=grid["dp"])
    fully_shard(uneven, mesh=mesh("dp"))
    crossed = net()
    fully_shard(crossed.first, mesh=grid["dp"])
    fully_shard(crossed, mesh=grid["tp"])
    for model, message in [(forgotten, "up.weight is a DTensor"), (uneven, r"\[2, 4\] ranks"), (crossed, "meshes")]:
        with pytest.raises(UnsupportedError, match=message):
            OptimizerStep(sgd(model.parameters()), model)


@pytest.mark.ranks(4)
def test_mesh_that_leaves_ranks_out_acts_alone_and_warns():
    model = fully_shard(Vector(2, "fp32"), mesh=mesh("dp", "tp")["tp"])
    with logged() as messages:
        step = OptimizerStep(torch.optim.SGD(model.parameters(), lr=1.0), model)
    assert step(model(dist.get_rank())).weight == 2
    assert whole_weights(step)[0].tolist() == [[-0.5] * 2, [-2.5] * 2][dist.get_rank() // 2]
    assert len(messages) == 1 and "mesh has 2" in messages[0]
