"""Sizes, alignments and orders in memory, which kernels that work on raw addresses have to get right by themselves."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from ampstep import ClipNorm, ClipValue, GradNormLogger
from ampstep.engines.torch_fused import blocks
from tests.engines.twin import Twin, exact_gradient, random_parameters
from tests.support import assert_same, gradient, make_step, parameter, weight_dtype, weights

pytestmark = pytest.mark.all_engines

KINDS = ["fp32", "fp16-master", "bf16-master"]
adamw = partial(AdamW, lr=0.1, eps=1e-2, weight_decay=0.3, amsgrad=True)


def train(twin):
    twin.update()
    twin.update(shares=(1, 3))


@pytest.mark.parametrize("mode", KINDS)
def test_odd_sizes(mode, engine):
    shapes = [(), (0,), (1023,), (1024,), (3, 0, 2), (1025,), (17, 1, 3), (0,)]
    train(Twin(random_parameters(mode, shapes), adamw, mode, engine, clip=ClipNorm(5.0)))


@pytest.mark.parametrize("clip", [ClipNorm(1.0), ClipValue(1.0)], ids=["norm", "value"])
@pytest.mark.parametrize("mode", KINDS)
def test_only_empty_tensors(mode, engine, clip):
    train(Twin(random_parameters(mode, [(0,), (2, 0)]), adamw, mode, engine, clip=clip))


@pytest.mark.parametrize("mode", KINDS)
def test_tensors_longer_than_a_chunk(mode, engine, monkeypatch, device):
    monkeypatch.setitem(blocks.CAPACITY, device, 2**12)
    chunk = {"torch": 2**15, "torch-fused": 2**12, "numba": 2**17, "triton": 2**13}[engine]
    train(Twin(random_parameters(mode, [(2 * chunk + 77,), (5,), (chunk,)]), adamw, mode, engine, clip=ClipNorm(5.0)))


@pytest.mark.full
def test_many_tensors_in_many_groups(engine):
    def make(parameters):
        return SGD([{"params": parameters[i : i + 60], "lr": 1 / (i + 2)} for i in (0, 60, 120)])

    train(Twin(random_parameters("fp32", [(2,)] * 131), make, "fp32", engine, clip=ClipNorm(15.0, per_group=True)))


@pytest.mark.parametrize("clip", [ClipNorm(5.0), ClipValue(3.0)], ids=["norm", "value"])
def test_fp32_parameters_between_16_bit_ones(engine, clip):
    parameters = [parameter(torch.randn(9), mode) for mode in ("bf16-master", "fp32", "bf16-master", "fp32")]
    twin = Twin(parameters, adamw, "bf16-master", engine, clip=clip)
    train(twin)
    twin.update()


@pytest.mark.parametrize("mode", KINDS)
def test_misaligned_views_leave_their_neighbours_alone(mode, engine):
    flat = torch.randn(2200).to(weight_dtype(mode))
    before, spans = flat.clone(), [slice(1, 1100), slice(1103, 2130), slice(2130, 2133)]
    train(Twin([nn.Parameter(flat[span]) for span in spans], adamw, mode, engine))
    for span in spans:
        before[span] = flat[span]
    assert torch.equal(flat, before)


@pytest.mark.parametrize("mode", KINDS)
def test_misaligned_gradients(mode, engine):
    """The backward pass of `cat` hands out views of one tensor."""
    parameters = [parameter(torch.zeros(size), mode) for size in (3, 2051)]
    step = make_step(SGD(parameters, lr=1.0), mode=mode, engine=engine)
    g = exact_gradient(torch.empty(2054))
    for _ in range(2):
        assert step(gradient(torch.cat(parameters), g)).grad_norm == pytest.approx(g.double().norm().item())
    assert torch.equal(torch.cat(weights(step)), -2 * g)


def test_the_bits_do_not_depend_on_alignment(engine):
    """A resumed run has its tensors at other addresses."""
    if engine == "torch":
        pytest.skip("up to torch's own kernels")
    start, g = torch.randn(2, 3000)

    def run(offset):
        padding, p = nn.Parameter(torch.zeros(offset)), nn.Parameter(torch.zeros(3000 + offset)[offset:].copy_(start))
        step = make_step(adamw([p]), mode="fp32", engine=engine, max_grad_norm=1.0)
        padded = torch.cat([torch.zeros(offset), g])
        return [step(gradient(torch.cat([padding, p]), padded)).grad_norm for _ in range(2)], p.detach()

    assert_same(run(1), run(0))


@pytest.mark.parametrize("mode", KINDS)
def test_permuted_dimensions(mode, engine):
    convolution, matrix = (p.detach() for p in random_parameters(mode, [(4, 3, 2, 5), (3, 7)]))
    parameters = [nn.Parameter(convolution.contiguous(memory_format=torch.channels_last)), nn.Parameter(matrix.t())]
    train(Twin(parameters, adamw, mode, engine))
    assert parameters[0].is_contiguous(memory_format=torch.channels_last) and parameters[1].t().is_contiguous()


@pytest.mark.parametrize("mode", KINDS)
def test_gradients_that_share_memory(mode, engine):
    a, b = parameter(torch.zeros(2, 2), mode), parameter(torch.zeros(2, 2), mode)
    step = make_step(SGD([a, b], lr=1.0), mode=mode, engine=engine, max_grad_norm=1.0)
    for _ in range(2):
        step(gradient(a.view(-1) + b.view(-1), 1))
    assert torch.cat(weights(step)).flatten().tolist() == pytest.approx([-2 / 8**0.5] * 8, rel=1e-5)


@pytest.mark.parametrize("mode", ["fp32", "bf16-master"])
def test_the_norm_of_a_long_tensor(mode, engine, device):
    # The interpreter is slow. This is still more chunks than the kernel that adds them up takes in one turn.
    size = 2**20 + 9000 if engine == "triton" and device == "cpu" else 2**24
    p = parameter(torch.zeros(size), mode)
    g = (torch.rand(size) + 1).to(p.dtype)
    norms = []

    class Measured(Exception):
        pass

    def stop(found, update):
        norms.append(found["grad_2.0_norm_total"])
        raise Measured

    step = make_step(SGD([p]), mode=mode, engine=engine, hooks=[GradNormLogger(stop)])
    with pytest.raises(Measured):
        step(gradient(p, g))
    # Both torch engines measure with one function, which sums longer blocks in fp32 than the kernels do.
    assert norms == [pytest.approx(g.double().norm().item(), rel=1e-5 if engine.startswith("torch") else 2e-6)]
