"""Undoing what a forward pass that overflowed has written to the model's buffers, such as BatchNorm's statistics."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ampstep.compat import torch_internals
from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import version
from ampstep.compat.weak_hook import Registration
from ampstep.errors import NonFiniteError, list_names
from ampstep.tensors import multi_tensor
from ampstep.tensors.layout import has_formats, is_plain
from ampstep.weights.names import stable_names

LARGEST_UNASKED = 2**20
"""A layer whose buffers have more elements than this gets no copy until one of them has been seen to change."""


class _Layer:
    """One module's buffers, and their copies from the end of the last window."""

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        self.module, self.names, self._live = module, names, torch_internals.buffers_of(module)
        self.is_norm = getattr(module, "track_running_stats", False)
        self._floats = [name for name in names if self._live[name].is_floating_point()]
        self.copies: list[Tensor] = []
        self.seen = self.marks()

    @property
    def buffers(self) -> list[Tensor]:
        return [each for each in map(self._live.get, self.names) if each is not None]

    def marks(self) -> list[tuple[int, int]]:
        """What changes with an edit. BatchNorm's own kernels and writes through `.data` leave it as it is."""
        return [(id(each), version(each)) for each in map(self._live.get, self._floats) if each is not None]

    def fits(self, buffers: list[Tensor]) -> bool:
        return list(map(Tensor.size, buffers)) == list(map(Tensor.size, self.copies))

    def is_spoilt(self) -> bool:
        """Minus infinity does not count, since masks are made of it."""
        buffers = self.buffers
        before = self.copies if self.fits(buffers) else buffers
        return any(_count_overflows(new) > _count_overflows(old) for new, old in zip(buffers, before, strict=True))


class BufferGuard:
    """Keeps a copy of the buffers that training changes. Only a window that may have spoilt them reads the device."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model, self._has_window = model, False
        places: dict[nn.Module, list[str]] = {}
        for module, name in () if model is None else torch_internals.persistent_buffers(model):
            places.setdefault(module, []).append(name)
        self._layers = [_Layer(module, names) for module, names in places.items() if _may_change(module, names)]
        self._hooks = [Registration(module.register_load_state_dict_post_hook, self._loaded) for module in places]
        self._is_first_window = True
        self._copy([each for each in self._layers if sum(map(_size, each.buffers)) <= LARGEST_UNASKED])

    def _loaded(self, module: nn.Module, _: object) -> None:
        for layer in (each for each in self._layers if each.module is module):
            if layer.copies and not self._has_window:  # A checkpoint from mid-window has copies from before that.
                self._copy([layer])
            elif layer.fits(layer.buffers):
                layer.seen = layer.marks()

    @outside_inference_mode
    @torch.no_grad()
    def _copy(self, layers: list[_Layer]) -> None:
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        for layer in layers:
            buffers, seen, layer.seen = layer.buffers, layer.seen, layer.marks()
            if seen != layer.seen or not layer.copies:
                if any(map(is_lazy, buffers)):
                    continue
                if not layer.fits(buffers) or (buffers and buffers[0].device != layer.copies[0].device):
                    layer.copies = [torch.empty_like(each) for each in buffers]
            targets += layer.copies
            sources += buffers
        multi_tensor.copy_(targets, sources)

    def follow_model(self) -> None:
        """Moves the copies to their buffers' device. In an open window they keep the values from before it."""
        for layer in (each for each in self._layers if each.copies and each.fits(each.buffers)):
            layer.copies = [old.to(new.device) for new, old in zip(layer.buffers, layer.copies, strict=True)]
            layer.seen = layer.marks()

    def take_edits(self) -> None:
        """A forward pass is about to begin a window, so what the user has written since the last one is to stay."""
        for layer in self._layers:
            if layer.marks() != layer.seen and layer.fits(buffers := layer.buffers):
                # This may be the window's second forward pass, and the first may have overflowed.
                kept = [old.to(new.device) for new, old in zip(buffers, layer.copies, strict=True)]
                layer.copies = [
                    torch.where(new < torch.inf, new.detach(), old) for new, old in zip(buffers, kept, strict=True)
                ]
                layer.seen = layer.marks()

    def after_window(self, may_be_spoilt: bool) -> None:
        self._has_window = False
        if not self._layers:
            return
        if may_be_spoilt:
            self._restore()
        elif self._is_first_window:
            self._is_first_window = False
            for layer in self._layers:  # Most other buffers are constants, which are only watched from now on.
                if (
                    not layer.is_norm
                    and layer.fits(buffers := layer.buffers)
                    and all(map(_is_same, buffers, layer.copies))
                ):
                    layer.copies = []
        self._copy([x for x in self._layers if (x.module.training and (x.copies or x.is_norm)) or x.marks() != x.seen])

    @torch.no_grad()
    def _restore(self) -> None:
        if spoilt := [each for each in self._layers if each.copies and each.is_spoilt()]:
            # The norms before the overflow have seen the same bad batch.
            norms = [
                each for each in self._layers if each.is_norm and each.fits(each.buffers) and each.marks() == each.seen
            ]
            for layer in dict.fromkeys(spoilt + norms):
                for buffer, copy in zip(layer.buffers, layer.copies, strict=True):
                    buffer.data.copy_(copy)

    def error_for_lost(self) -> NonFiniteError | None:
        """The error to raise if a window has made a buffer NaN that has no copy."""
        lost = [
            each for x in self._layers if not x.copies for each in x.buffers if not is_lazy(each) and each.isnan().any()
        ]
        if lost and self._model is not None:
            known = stable_names(self._model, self._model.named_buffers())
            names = tuple(known[each] for each in lost if each in known)
            return NonFiniteError(
                f"The skipped window has left NaN in the model's {list_names(names)}, which the step had no copy of. "
                "Go back to the last checkpoint, and pass hooks=[ampstep.RestoreBuffers()].",
                names,
            )
        return None

    def state_dict(self) -> list[list[Tensor]]:
        return [list(each.copies) for each in self._layers]

    def load_state_dict(self, state: list[list[Tensor]] | None) -> None:
        """Takes the copies from before a checkpoint's open window, if it has those."""
        self._has_window = state is not None and len(state) == len(self._layers)
        if state is None or not self._has_window:
            self._copy([each for each in self._layers if each.copies])
            return
        for layer, copies in zip(self._layers, state, strict=True):
            layer.seen = layer.marks()
            layer.copies = [each.to(layer.buffers[0].device, copy=True) for each in copies]


def _may_change(module: nn.Module, names: list[str]) -> bool:
    """Buffers beside frozen weights do not, nor those of a quantised layer, which are integers and their scales."""
    buffers, parameters = [getattr(module, name) for name in names], list(module.parameters(recurse=False))
    if getattr(module, "track_running_stats", False):
        return all(is_lazy(each) or is_plain(each) for each in buffers)
    if any(
        is_lazy(each)
        or not is_plain(each)
        or each.is_inference()
        or (each.ndim > 1 and not has_formats(each) and each.dtype is not torch.float64)
        for each in buffers
    ):
        return False
    return any(map(Tensor.is_floating_point, buffers)) and (not parameters or any(p.requires_grad for p in parameters))


def _size(buffer: Tensor) -> int:
    return 0 if is_lazy(buffer) else buffer.numel()


def _is_same(buffer: Tensor, copy: Tensor) -> bool:
    return not buffer.is_meta and buffer.device == copy.device and torch.equal(buffer, copy)


def _count_overflows(values: Tensor) -> int:
    return int((~(values < torch.inf)).sum()) if values.is_floating_point() and not values.is_meta else 0
