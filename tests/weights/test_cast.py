import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import OptimizerStep, cast_model

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


class ScaleNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2))


class Subclassed(nn.BatchNorm1d):
    pass


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cast_model_keeps_norms_ties_and_integers(dtype):
    norms = [nn.LayerNorm(2), nn.BatchNorm2d(2), nn.GroupNorm(1, 2), nn.RMSNorm(2), ScaleNorm(), Subclassed(2)]
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Sequential(*norms))
    tied = model[1].weight = model[0].weight
    model.register_buffer("table", torch.ones(2))
    model.register_buffer("index", torch.arange(2))
    assert cast_model(model, dtype) is model
    assert model[0].weight is model[1].weight is tied
    assert {tied.dtype, model[1].bias.dtype} == {dtype}
    assert (model.table.dtype, model.index.dtype) == (torch.float32, torch.int64)
    assert {value.dtype for value in model[2].state_dict().values()} == {torch.float32, torch.int64}


def test_cast_model_refuses_other_dtypes():
    with pytest.raises(ValueError, match="torch.bfloat16"):
        cast_model(nn.Linear(1, 1), "bf16")
    with pytest.raises(TypeError, match="keep_fp32 must be a function"):
        cast_model(nn.Linear(1, 1), torch.bfloat16, keep_fp32=["head"])


def test_keep_fp32_keeps_whole_modules_and_what_is_tied_to_them():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))
    model[0].weight = model[2][0].weight
    cast_model(model, torch.bfloat16, keep_fp32=lambda name, module: name == "2")
    narrow = [name for name, p in model.named_parameters() if p.dtype is torch.bfloat16]
    assert narrow == ["0.bias", "1.weight", "1.bias"]
    assert model(torch.ones(2)).isfinite().all()


@pytest.mark.parametrize("part", ["inner", "norm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_part_can_be_called_by_itself(part, dtype):
    reference, x = HandWritten(), torch.randn(3, 4)
    model = cast_model(copy.deepcopy(reference), torch.bfloat16)
    assert_close(getattr(model, part)(x.to(dtype)), getattr(reference, part)(x), torch.bfloat16)


class Router(nn.Linear):
    def forward(self, x):
        return x @ self.weight.float().T


class WithFp32Region(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.router = nn.Linear(2, 2), Router(2, 2)

    def forward(self, x):
        hidden = self.body(x)
        with torch.autocast(x.device.type, enabled=False):
            return self.router(hidden.float())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_region_that_turns_autocast_off_stays_fp32(compiled, device):
    model = cast_model(WithFp32Region(), torch.bfloat16)
    model = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    assert model(torch.ones(2)).dtype is torch.float32
    with torch.autocast(device, torch.bfloat16):
        assert model(torch.ones(2)).dtype is torch.float32


def test_the_layers_of_a_stack_are_compiled_once():
    torch.compiler.reset()
    model, graphs = cast_model(nn.Sequential(*(HandWritten() for _ in range(12))), torch.bfloat16), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for layer in model:
        layer.compile(backend=backend, fullgraph=True)
    assert model(torch.ones(3, 4)).isfinite().all() and len(graphs) <= 2


def test_parameters_on_one_memory_stay_on_one():
    flat = torch.ones(2)
    a, b = cast_model(nn.ParameterList([nn.Parameter(flat), nn.Parameter(flat)]), torch.bfloat16)
    assert a.data_ptr() == b.data_ptr()


def test_a_16_bit_buffer_is_not_rounded_to_the_other_format():
    model = nn.Module()
    model.register_buffer("fine", torch.tensor(1 + 2**-10, dtype=torch.float16))
    assert cast_model(model, torch.bfloat16).fine.item() == 1 + 2**-10


class HandWritten(nn.Module):
    """Written for fp32: it mixes buffers and new tensors with its activations, and uses a child's weight itself."""

    def __init__(self):
        super().__init__()
        self.inner, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.register_buffer("bias", torch.randn(3, 3))
        self.register_buffer("basis", torch.randn(4, 4))

    def forward(self, x: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        h = self.norm(self.inner(x)) @ self.basis / 4
        attended = (h @ h.transpose(-1, -2) + self.bias).softmax(-1) @ h
        return gain * nn.functional.linear(attended + torch.ones(4, device=x.device), self.inner.weight)


MODELS = {
    "hand-written": HandWritten,
    "norms": lambda: nn.Sequential(
        nn.Linear(4, 4), nn.LayerNorm(4), nn.BatchNorm1d(3), nn.GroupNorm(1, 3), nn.Linear(4, 4)
    ),
    "transformer": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1),
    "convolution": lambda: nn.Sequential(nn.Conv1d(3, 3, 1), nn.PReLU(), nn.InstanceNorm1d(3, affine=True)),
    "spectral norm": lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 4)),
    "parametrized": lambda: nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 4)),
    "gru": lambda: nn.GRU(4, 4),
    "lstm": lambda: nn.LSTM(4, 4),
}


def assert_close(found, expected, dtype):
    found, expected = (each[0] if isinstance(each, tuple) else each for each in (found, expected))
    assert (found - expected).norm() < 16 * torch.finfo(dtype).eps * expected.norm()


@DTYPES
@pytest.mark.every_case
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_cast_model_runs_outside_autocast_on_any_input(name, dtype, grad, device):
    reference, x = MODELS[name]().eval(), torch.randn(2, 3, 4)
    model = cast_model(copy.deepcopy(reference), dtype)
    with torch.set_grad_enabled(grad):
        for given in (x, x.to(dtype)):
            assert_close(model(given), reference(x), dtype)
    assert not torch.is_autocast_enabled(device)


WAYS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "compile": lambda model: torch.compile(model, backend="eager", fullgraph=True),
    "cast again": lambda model: cast_model(cast_model(model, torch.float32), torch.bfloat16),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_copy_of_a_cast_model_runs_on_its_own_weights(way, device):
    reference, x = HandWritten(), torch.randn(2, 3, 4)
    model = cast_model(copy.deepcopy(reference), torch.bfloat16)
    other = WAYS[way](model)
    if way in ("deepcopy", "pickle"):
        model.inner.weight.data.zero_()
    assert_close(other(x), reference(x), torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        assert_close(other(x), reference(x), torch.bfloat16)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_it_still_looks_like_the_model_that_it_was():
    model = cast_model(HandWritten(), torch.bfloat16)
    assert list(inspect.signature(model.forward).parameters) == ["x", "gain"]
    layers, x = cast_model(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.bfloat16), torch.ones(2).bfloat16()
    traced = [torch.fx.symbolic_trace(layers), torch.export.export(layers, (x,)).module()]
    for made in [*traced, torch.jit.script(layers)] if hasattr(torch.jit, "script") else traced:
        assert torch.equal(made(x), layers(x))


def test_a_replica_for_data_parallel_runs_on_its_own_weights():
    layer = cast_model(nn.Linear(1, 1), torch.bfloat16)
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.full((1, 1), 3).bfloat16(), torch.ones(1).bfloat16()
    assert replica(torch.ones(1)).item() == 4


@pytest.mark.parametrize("way", ["fp32_weights", "float", "cast_model"])
def test_with_fp32_weights_it_computes_in_fp32(way):
    layer = cast_model(nn.Linear(1, 1, bias=False), torch.bfloat16)
    nn.init.ones_(layer.weight)
    x = torch.tensor([1 + 2**-20])
    if way == "fp32_weights":
        with OptimizerStep(SGD(layer.parameters())).fp32_weights():
            assert layer(x) == x
    else:
        assert (layer.float() if way == "float" else cast_model(layer, torch.float32))(x) == x
        assert ("forward" in vars(layer)) == (way == "float")


def test_a_cast_model_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        reference = weakref.ref(cast_model(HandWritten(), torch.bfloat16))
        assert reference() is None
    finally:
        gc.enable()
