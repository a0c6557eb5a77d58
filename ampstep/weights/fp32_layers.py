"""Which parts of a model `cast_model` leaves in fp32."""

import re

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

# This matches torch's normalisation layers and most hand-written ones: LayerNorm, BatchNorm2d, LlamaRMSNorm.
_NORM_CLASS = re.compile(r"Norm(\dd)?$")


def _has_base(module: nn.Module, pattern: str | re.Pattern[str]) -> bool:
    return any(re.search(pattern, base.__name__) for base in type(module).__mro__)


def is_norm(module: nn.Module) -> bool:
    return _has_base(module, _NORM_CLASS)


def has_spectral_norm(module: nn.Module) -> bool:
    """Whether the module has a spectral norm, which multiplies weight and buffers in operations that autocast skips."""
    if isinstance(module, ParametrizationList):
        return any(is_norm(each) and next(each.buffers(), None) is not None for each in module)
    buffers = dict(module.named_buffers(recurse=False))
    return any(name.removesuffix("orig") + "u" in buffers for name, _ in module.named_parameters(recurse=False))


def needs_fp32(module: nn.Module) -> bool:
    """Whether this is one of torch's layers whose operations have no 16-bit form, or mix no dtypes under autocast."""
    if isinstance(module, ParametrizationList):
        return any(_has_base(each, "^_Orthogonal$") for each in module)
    return mixes_no_dtypes(module) or hasattr(module, "weight_fake_quant")


def mixes_no_dtypes(module: nn.Module) -> bool:
    is_weighted_bag = isinstance(module, nn.EmbeddingBag) and module.mode == "sum"  # It may get `per_sample_weights`.
    return is_weighted_bag or isinstance(module, nn.Bilinear) or _has_base(module, "^FakeQuantizeBase$")


def listed_as_fp32(model: nn.Module, dtype: torch.dtype) -> set[Tensor]:
    """The parameters that `from_pretrained` of transformers or diffusers would leave in fp32, such as routers'."""
    found: set[Tensor] = set()
    for module in model.modules():
        patterns = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
        if dtype is torch.float16 or any(base.__module__.startswith("diffusers.") for base in type(module).__mro__):
            patterns += getattr(module, "_keep_in_fp32_modules", None) or ()
        if patterns:
            listed = re.compile("|".join(each.replace("*", ".*") for each in patterns))
            found.update(each for name, each in module.named_parameters(remove_duplicate=False) if listed.search(name))
    return found
