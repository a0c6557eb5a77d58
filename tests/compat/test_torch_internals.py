"""Each private attribute of torch that the package relies on. tests/distributed has those of DDP, FSDP and DTensor."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import ampstep
from ampstep.compat import torch_internals
from ampstep.tensors import multi_tensor
from tests.support import parameter


def test_no_other_module_reaches_into_torchs_namespace():
    sources = [path for path in Path(ampstep.__file__).parent.rglob("*.py") if path.parent.name != "compat"]
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|\._(version|local_tensor|values)\b")
    assert len(sources) > 30 and [path.name for path in sources if private.search(path.read_text())] == []


def test_multi_tensor_operations_on_mixed_lists():
    tensors, ones = [torch.tensor([3.0, 4.0]), torch.tensor([3.0, 4.0]).half()], [torch.ones(2)] * 2
    assert [float(norm) for norm in multi_tensor.norms(tensors, 2, torch.float32)] == [5, 5]
    multi_tensor.mul_(tensors, torch.tensor(2.0, dtype=torch.float64))
    multi_tensor.add_(tensors, ones)
    multi_tensor.lerp_(tensors, list(map(torch.ones_like, tensors)), 0.5)
    multi_tensor.increment_(tensors)
    multi_tensor.sub_(tensors, ones)
    multi_tensor.clamp_(tensors, 4.5)
    assert [each.tolist() for each in tensors] == [[4, 4.5]] * 2
    multi_tensor.copy_(tensors, ones)
    multi_tensor.zero_(tensors[:1])
    assert [each.tolist() for each in tensors] == [[0, 0], [1, 1]]


def test_fused_optimizers(device):
    found = [torch_internals.has_fused_optimizer(name, device) for name in ("adam", "adamw", "sgd", "rmsprop")]
    assert found == [True, True, True, False] and callable(torch_internals.fused_optimizer("adamw"))


def test_views_and_autocast(device):
    tensor = torch.ones(2)
    assert torch_internals.is_view(tensor[:1]) and not torch_internals.is_view(tensor)
    with torch.autocast(device):
        assert torch_internals.is_any_autocast_enabled()
    assert not torch_internals.is_any_autocast_enabled()


def test_finding_the_cuda_graphs_of_torch_compile(monkeypatch):
    from torch._inductor import cudagraph_trees

    gpu, containers = torch.device("cuda:1"), {}
    monkeypatch.setattr(cudagraph_trees.local, "tree_manager_containers", containers)
    assert not torch_internals.compiles_cuda_graphs(gpu)
    cudagraph_trees.get_container(1).tree_manager = object()
    assert torch_internals.compiles_cuda_graphs(gpu) and not torch_internals.compiles_cuda_graphs(torch.device("cpu"))


def test_version_and_sparse_values():
    tensor = torch.ones(2)
    before = torch_internals.version(tensor)
    assert torch_internals.version(tensor.add_(1)) == before + 1
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,), check_invariants=True)
    torch_internals.sparse_values(sparse).mul_(2)
    assert sparse.to_dense().tolist() == [6, 0] and torch_internals.sparse_indices(sparse).tolist() == [[0, 0]]


def test_the_layout_guard_sees_all_that_a_kernel_assumes():
    tensor = torch.ones(2, 2)
    holds_for = torch_internals.layout_guard([tensor])
    others = [tensor.t(), tensor.half(), tensor.to_sparse(), tensor[:1], tensor.view(-1), tensor.to("meta"), None]
    assert holds_for(tensor.clone()) and not any(map(holds_for, others))


def test_memory_users():
    tensor = torch.ones(2)
    memory, users = torch_internals.memory_users(tensor)
    other = tensor.detach()
    assert users == 1 and torch_internals.memory_users(other) == (memory, 2)
    del other
    assert torch_internals.memory_users(tensor) == (memory, 1)


def test_where_torch_cannot_count_users_a_kept_gradient_is_still_not_overwritten(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count", raising=False)
    p, kept = parameter([0.0], "bf16-master"), []
    hook = type("Keeping", (ampstep.Hook,), {"before_update": lambda self, step: kept.append(p.grad)})()
    step = ampstep.OptimizerStep(SGD([p], lr=1), accumulation_steps=2, hooks=[hook])
    for value in (1, 3, 5, 7):
        step(value * p.sum())
    assert [each.item() for each in (*kept, p)] == [2, 6, -8]


def test_output_dtypes():
    assert torch_internals.output_dtypes(parameter([1.0]).half().grad_fn) == [torch.float16]


@pytest.mark.parametrize("place", ["pre", "post", "global pre", "global post"])
def test_step_hooks_are_seen_and_can_be_bypassed(place):
    p, calls = parameter([1.0]), []
    optimizer = SGD([p], lr=1)
    register = {
        "pre": optimizer.register_step_pre_hook,
        "post": optimizer.register_step_post_hook,
        "global pre": register_optimizer_step_pre_hook,
        "global post": register_optimizer_step_post_hook,
    }[place]
    assert not torch_internals.has_step_hooks(optimizer)
    with register(lambda *_: calls.append(place)):
        assert torch_internals.has_step_hooks(optimizer)
        p.grad = torch.ones(1)
        torch_internals.step_without_hooks(optimizer)
    assert (p.item(), calls) == (0, [])


@pytest.mark.filterwarnings("error")
def test_a_schedulers_tracker_is_told_from_a_replaced_step():
    optimizer = SGD([parameter([1.0])])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert not torch_internals.step_is_replaced(optimizer)
    torch_internals.mark_stepped(optimizer)
    scheduler.step()
    optimizer.step = lambda: None
    assert torch_internals.step_is_replaced(optimizer)


def test_the_scalers_fingerprint_follows_every_kind_of_change(device):
    p, scaler = parameter([1.0]), torch.amp.GradScaler(device)
    optimizer = SGD([p])
    changes = [
        lambda: scaler.load_state_dict({**scaler.state_dict(), "scale": 4.0}),
        lambda: scaler.set_growth_interval(3),
        lambda: scaler.scale(p.sum()).backward(),
        lambda: (scaler.step(optimizer), scaler.update()),
        lambda: scaler.update(8.0),
    ]
    for change in changes:
        before = torch_internals.scaler_fingerprint(scaler)
        change()
        assert torch_internals.scaler_fingerprint(scaler) != before


def test_names_and_buffers_of_wrapped_modules():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    norm = nn.BatchNorm1d(1)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    model = torch.compile(nn.Sequential(checkpoint_wrapper(norm)), backend="eager")
    assert [torch_internals.without_wrappers(name) for name, _ in model.named_parameters()] == ["0.weight", "0.bias"]
    kept = ["running_mean", "running_var", "num_batches_tracked"]
    assert torch_internals.persistent_buffers(model) == [(norm, name) for name in kept]


def test_views_of_a_modules_members_are_live():
    model = nn.Module()
    views = torch_internals.member_views(model)
    model.child, model.weight = nn.Tanh(), parameter([0.0])
    assert [list(view) for view in views] == [[model.child], [model.weight]]
    assert callable(getattr(model, torch_internals.REPLICATE))


def test_the_node_that_copies_to_replicas():
    from torch.nn.parallel.replicate import _broadcast_coalesced_reshape

    broadcast = torch.nn.parallel._functions.Broadcast
    assert "Broadcast" in _broadcast_coalesced_reshape.__code__.co_names
    assert torch_internals.copies_to_replicas(broadcast._backward_cls())
    assert not torch_internals.copies_to_replicas((parameter([0.0]) * 2).grad_fn)


def test_the_function_behind_a_node():
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())

    p = parameter([0.0])
    assert [torch_internals.function_of(type(each.grad_fn)) for each in (Same.apply(p), p * 2)] == [Same, None]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_optimizers_without_hooks_and_in_backward():
    from torch.distributed.optim import _apply_optimizer_in_backward

    p = parameter([0.0])
    assert torch_internals.takes_hooks(SGD([p])) and not torch_internals.takes_hooks(SGD.__new__(SGD))
    assert not torch_internals.has_optimizer_in_backward(p)
    _apply_optimizer_in_backward(SGD, [p], {})
    with pytest.raises(ampstep.UnsupportedError, match="inside the backward pass"):
        ampstep.OptimizerStep(SGD([p]))
