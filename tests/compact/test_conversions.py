"""Every engine widens and narrows masters and moments to the bits of the formats in plain torch."""

import math

import pytest
import torch

from ampstep.storage.conversions import Conversion, convert
from ampstep.storage.keys import keys_for
from ampstep.storage.moments import Moment
from ampstep.storage.split import LOW_DTYPES, SplitMasters
from ampstep.tensors.tables import BF16, FP32, SIGNED8, UNSIGNED8
from tests.compact.support import Run
from tests.support import assert_same

pytestmark = pytest.mark.all_engines


def values():
    drawn = [torch.randn(shape) * 10 ** (-5 * torch.rand(shape)) for shape in [(2**13 + 1024 + 131,), (7, 5), (0,)]]
    drawn[0][[5, 300]] = torch.tensor([math.inf, 0.0])
    return [drawn[0], drawn[1].t(), drawn[2]]


def engines_of(engine):
    return Run([torch.ones(1)], None, engine=engine).step._inner.engines


@pytest.mark.parametrize("bits", [32, 24, 16])
def test_masters(engine, bits):
    wide, keys, engines = values(), keys_for(1, range(3)), engines_of(engine)
    wide[0][7] = torch.tensor(-1, dtype=torch.int32).view(torch.float32)
    ours, theirs = (
        SplitMasters(
            [torch.empty_like(each, dtype=torch.bfloat16) for each in wide],
            [torch.empty_like(each, dtype=LOW_DTYPES[bits]) for each in wide if bits > 16],
        )
        for _ in range(2)
    )
    convert(Conversion.of_masters(theirs, wide, keys))
    engines.convert(Conversion.of_masters(ours, wide, keys), None, None)
    engines.convert(Conversion.of_masters(ours, wide), None, None)
    expected = [torch.empty_like(each) for each in wide]
    convert(Conversion.of_masters(theirs, expected))
    assert_same([ours.weights, ours.lows, wide], [theirs.weights, theirs.lows, expected])


@pytest.mark.parametrize("kind", [BF16, SIGNED8, UNSIGNED8])
def test_moments(engine, kind):
    wide, keys, engines = values(), keys_for(1, range(3)), engines_of(engine)
    wide = [each.square() if kind == UNSIGNED8 else each for each in wide]
    theirs = [Moment.empty(each, kind) for each in wide]
    ours = [Moment.empty(each, kind) for each in wide]
    convert(Conversion.of_moments(theirs, wide, keys))
    engines.convert(Conversion.of_moments(ours, wide, keys), None, None)
    engines.convert(Conversion.of_moments(ours, wide), None, None)
    assert_same([each.tensors for each in ours], [each.tensors for each in theirs])
    assert_same(wide, [each.converted(each.values, FP32).values for each in theirs])
