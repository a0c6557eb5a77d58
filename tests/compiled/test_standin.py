"""The PTX stand-in itself, on kernels with known results and on kernels that it must refuse."""

import math

import pytest
import torch

from tests import ptx_standin

if not ptx_standin.is_installed():
    pytest.skip("needs -p tests.ptx_standin", allow_module_level=True)

import triton
import triton.language as tl

from tests.cuda_standin.installed import take_hazards
from tests.ptx_standin.memory import Fault
from tests.ptx_standin.settings import settings
from tests.support import assert_same


def any_floats(size):
    return torch.randint(-(2**31), 2**31, (size,)).int().view(torch.float32)


def ulps_between(one, other):
    bits = torch.int64 if one.dtype is torch.float64 else torch.int32
    return int((one.view(bits).long() - other.view(bits).long()).abs().max())


@triton.jit
def elementwise(x, y, results, halves, size, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(x + index, mask=index < size), tl.load(y + index, mask=index < size)
    tl.store(results + index, tl.div_rn(a * b + a, tl.sqrt_rn(tl.abs(b))), mask=index < size)
    tl.store(halves + index, a.to(tl.float16), mask=index < size)


@pytest.mark.parametrize("size", [1, 127, 4096, 40_001])
def test_arithmetic_on_every_kind_of_float(size):
    x, y, results, halves = any_floats(size), any_floats(size), torch.zeros(size), torch.zeros(size).half()
    elementwise[(triton.cdiv(size, 512),)](x, y, results, halves, size, 512, enable_fp_fusion=False)
    roots = y.abs().double().sqrt().float()
    assert_same([results, halves], [((x * y + x).double() / roots.double()).float(), x.half()])


@triton.jit
def across_threads(x, sums, peaks, transposed, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns, start = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.program_id(0) * ROWS * COLUMNS
    matrix = tl.load(x + start + rows[:, None] * COLUMNS + columns[None, :])
    tl.store(sums + tl.program_id(0), tl.sum(matrix.to(tl.float32)))
    tl.store(peaks + tl.program_id(0) * ROWS + rows, tl.max(matrix, 1))
    tl.store(transposed + start + columns[:, None] * ROWS + rows[None, :], tl.trans(matrix))


def test_reductions_and_shared_memory():
    x = torch.randint(-999, 999, (3, 16, 128)).int()
    results = torch.zeros(3), torch.zeros(3, 16).int(), torch.zeros(3, 128, 16).int()
    across_threads[(3,)](x, *results, 16, 128)
    assert_same(results, (x.sum((1, 2)).float(), x.amax(2), x.transpose(1, 2)))


@triton.jit
def on_bytes(x, widened, tripled):
    index = tl.arange(0, 1024)
    values = tl.load(x + index).to(tl.int32)
    tl.store(widened + index, (values * 77 >> 3) ^ (values & 255))
    tl.store(tripled + index, (values * 3).to(tl.int8))


def test_bytes_are_widened_and_cut_down():
    x = torch.randint(-128, 128, (1024,), dtype=torch.int8)
    results = torch.zeros(1024).int(), torch.zeros_like(x)
    on_bytes[(1,)](x, *results)
    assert_same(results, ((x.int() * 77 >> 3) ^ (x.int() & 255), x * 3))


@triton.jit
def transcendental(x, exponentials, logarithms, quotients):
    index = tl.arange(0, 512)
    values = tl.load(x + index)
    tl.store(exponentials + index, tl.exp(values))
    tl.store(logarithms + index, tl.log(tl.abs(values)))
    tl.store(quotients + index, 3.0 / values.to(tl.float32))


@pytest.mark.parametrize("perturb", [0, 1])
def test_approximate_instructions_err_only_when_told_to(perturb, monkeypatch):
    monkeypatch.setattr(settings, "perturb", perturb)
    x = torch.randn(512, dtype=torch.float64) * 100
    x[:5] = torch.tensor([0, 1e-310, math.inf, -800, 720], dtype=torch.float64)
    exponentials, logarithms, quotients = x.clone(), x.clone(), x.float()
    transcendental[(1,)](x, exponentials, logarithms, quotients)
    assert ulps_between(exponentials, x.exp()) <= 1 and ulps_between(logarithms, x.abs().log()) <= 1
    assert ulps_between(quotients, (3 / x.float().double()).float()) == 2 * perturb


@triton.jit
def one_instruction(x, y, results, TEXT: tl.constexpr):
    index = tl.arange(0, 32)
    operands = [tl.load(x + index), tl.load(y + index)]
    tl.store(results + index, tl.inline_asm_elementwise(TEXT, "=r,r,r", operands, tl.float32, True, 1))


def result_of(opcode, a, b):
    results = torch.zeros(32)
    one_instruction[(1,)](torch.full((32,), a), torch.full((32,), b), results, f"{opcode} $0, $1, $2;", num_warps=1)
    return results[0]


@pytest.mark.parametrize(
    ("opcode", "a", "b", "expected"),
    [
        ("add.rp.f32", 1.0, 1e-30, 1 + 2**-23),
        ("add.rz.f32", 1.0, -1e-30, 1 - 2**-24),
        ("add.rm.f32", -1.0, -1e-30, -1 - 2**-23),
        ("add.rn.f32", 1.0, 1e-30, 1.0),
        ("mul.rn.f32", 2.0**-100, 2.0**-40, 2.0**-140),
        ("mul.rn.ftz.f32", 2.0**-100, 2.0**-40, 0.0),
        ("mul.rn.ftz.f32", 2.0**-140, 2.0**100, 0.0),
    ],
)
def test_rounding_and_flushing(opcode, a, b, expected):
    assert result_of(opcode, a, b).item() == expected


def test_a_nan_has_the_bits_of_a_gpus():
    assert result_of("mul.rn.f32", 0.0, math.inf).view(torch.int32).item() == 0x7FFFFFFF


def test_an_unknown_instruction_is_refused():
    with pytest.raises(NotImplementedError, match="does not know add.sat.f32"):
        result_of("add.sat.f32", 1.0, 1.0)


@triton.jit
def increment(table):
    pointers = tl.multiple_of(tl.load(table).to(tl.pointer_type(tl.float32)), 16) + tl.arange(0, 512)
    tl.store(pointers, tl.load(pointers) + 1)


def increment_at(address, programs=1):
    increment[(programs,)](torch.tensor([address]))


def test_a_tensor_is_reached_by_its_address():
    values = torch.zeros(1024)
    increment_at(values[:512].data_ptr())
    assert values.tolist() == [1] * 512 + [0] * 512


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.zeros(1024)[1:513], "misaligned"),
        (lambda: torch.zeros(1024)[:511], "out of bounds"),
        (lambda: torch.zeros(512, device="cpu"), "out of bounds"),
        (lambda: torch.zeros(512, device="cuda:1"), "out of bounds"),
    ],
    ids=["misaligned", "past a view", "on the host", "on another device"],
)
def test_a_bad_access_is_refused(make, words):
    values = make()
    with pytest.raises(Fault, match=words):
        increment_at(values.data_ptr())


def test_freed_memory_is_refused():
    address = torch.zeros(2**22)[2**21 :].data_ptr()
    with pytest.raises(Fault, match="out of bounds"):
        increment_at(address)


def test_blocks_that_race_are_refused():
    values = torch.zeros(512)
    with pytest.raises(Fault, match="blocks race"):
        increment_at(values.data_ptr(), programs=2)


@triton.jit
def rotate(x, WAITS: tl.constexpr):
    index = tl.arange(0, 128)
    values = tl.load(x + (index + 1) % 128)
    if WAITS:
        tl.debug_barrier()
    tl.store(x + index, values)


def test_threads_race_unless_they_wait_at_a_barrier():
    values = torch.arange(128.0)
    rotate[(1,)](values, True)
    assert_same(values, torch.arange(128.0).roll(-1))
    with pytest.raises(Fault, match="threads race"):
        rotate[(1,)](values, False)


@pytest.mark.parametrize("waits", [True, False])
def test_a_kernel_counts_in_races_between_streams(waits):
    values, side = torch.zeros(512), torch.cuda.Stream()
    table = torch.tensor([values.data_ptr()])
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        increment[(1,)](table)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    values.add_(1)
    assert bool(take_hazards()) is not waits
    torch.cuda.synchronize()
