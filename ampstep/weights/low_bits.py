"""Reading and writing a weight at its full precision, and deciding which low bits are its own. It needs no step."""

from dataclasses import replace

import torch
from torch import Tensor

from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import local
from ampstep.storage import split
from ampstep.storage.checksum import checksum_of
from ampstep.tensors.layout import is_plain, place_of
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.weights.kept import Kept, keep, kept_with
from ampstep.weights.saved_master import SavedMaster, is_rounding, with_edits


@outside_inference_mode
def exact_values(weight: Tensor) -> Tensor:
    """This rank's part of the weight with all its bits, on its device or on the host. It is not to be written to.

    If the weight has no low bits, the result has the weight's own dtype.
    """
    shard = local(weight).detach()
    if shard.dtype not in HALF_DTYPES or (kept := kept_with(weight)) is None:
        return shard
    settle(weight)
    if (master := kept.master()) is not None:
        master.publish_edit()
    if kept.unrounded is not None and _is_rounded_from(shard, kept.unrounded):
        return kept.unrounded
    if (stored := kept.stored) is None or stored.shape != shard.shape:
        return shard
    if stored.dtype is not torch.float32:
        return split.joined(shard, stored) if shard.dtype is torch.bfloat16 else shard
    shard = shard.to(stored.device)
    return stored.data if torch.equal(stored.to(shard.dtype), shard) else with_edits(stored.data, shard)


@outside_inference_mode
def set_exact_values(weight: Tensor, values: Tensor) -> None:
    """Sets this rank's part of the weight and its low bits."""
    drop_low_bits(weight)
    kept = kept_with(weight)
    if kept is not None and (master := kept.master()) is not None and master.stored is not None:
        master.assign(values.detach().float())
    else:
        local(weight).data.copy_(values.detach())
        note_rounding(weight, values)


def note_rounding(weight: Tensor, values: Tensor) -> None:
    """The weight has been rounded from `values`, or is about to be. If they have more bits, those are kept."""
    if weight.dtype not in HALF_DTYPES or not values.is_floating_point() or values.dtype is weight.dtype:
        return
    values = values.detach()
    if is_plain(values) and not values.is_meta and not torch.equal(values.to(weight.dtype).to(values.dtype), values):
        kept = keep(weight)
        kept.unrounded = values.to("cpu", torch.float32, copy=True)
        if (master := kept.master()) is not None:
            master.tell_steps()


def drop_low_bits(weight: Tensor) -> None:
    """From now on the weight's own values are all that there is. A checkpoint's master goes on waiting."""
    if (kept := kept_with(weight)) is not None:
        kept.unrounded = None
        _drop_trained_bits(kept)


def _drop_trained_bits(kept: Kept) -> None:
    kept.parked = kept.fits_checksum = None
    if (master := kept.master()) is not None:
        if master.has_moved and not master.is_swapped_in:
            master.clear()
        master.drop_low_bits()


@outside_inference_mode
def settle(weight: Tensor) -> None:
    """Drops low bits whose weight a load has replaced, and gives the master those that wait for this weight."""
    if (kept := kept_with(weight)) is None:
        return
    shard, master = local(weight).detach(), kept.master()
    if master is not None and master.is_averaged:
        return
    if master is not None and master.has_moved and not master.is_swapped_in:
        master = None  # Its step settles it again once it has been fitted.
    if kept.fits_checksum is not None and kept.fits_checksum != checksum_of(shard):
        _drop_trained_bits(kept)
    if kept.unrounded is not None and master is not None:
        if _is_rounded_from(shard, kept.unrounded):
            master.take_low_bits(kept.unrounded)
            # Weights may yet be loaded in a way that no hook sees. A whole master notices that by itself.
            kept.fits_checksum = checksum_of(shard) if master.is_split else None
        kept.unrounded = None
    if (saved := kept.saved) is None:
        return
    if master is not None or shard.dtype not in HALF_DTYPES:
        kept.saved, kept.fits_checksum = saved.restore(weight, master), None
    elif kept.master() is None and saved.values is not None and saved.recognises(shard.cpu()):
        drop_low_bits(weight)
        kept.saved, kept.parked = None, saved.values.clone()


def _is_rounded_from(shard: Tensor, values: Tensor) -> bool:
    if shard.shape != values.shape or shard.dtype not in HALF_DTYPES:
        return False
    shard = shard.cpu()
    return torch.equal(values.to(shard.dtype), shard) or bool(is_rounding(shard, values, shard.dtype).all())


def offer(weight: Tensor, saved: SavedMaster) -> None:
    """Gives the weight a checkpoint's master: now if it is the weight that was saved, and otherwise once it is."""
    withdraw(weight)
    kept = keep(weight)
    if saved.values is not None and kept.stored is not None and place_of(saved.values) == place_of(kept.stored):
        saved.values = saved.values.clone()
    kept.saved = saved
    settle(weight)
    if kept.saved is not None and kept.saved.values is not None:
        kept.saved.values = kept.saved.values.clone()  # The user may overwrite the state that was loaded.
    if (master := kept.master()) is not None:
        master.tell_steps()


def withdraw(weight: Tensor) -> None:
    """Drops the checkpoint's master that is waiting, since another checkpoint is about to be loaded."""
    if (kept := kept_with(weight)) is not None:
        if kept.saved is not None:
            kept.saved.put_back_ties(local(weight).data)
        kept.saved, kept.is_resuming = None, False


def before_load(weight: Tensor, incoming: Tensor) -> None:
    """`load_state_dict` is about to copy `incoming` into the weight, and other values replace the whole master.

    The low bits are dropped only when they are next needed, since an average is often loaded for a validation pass,
    and the weights loaded back afterwards.
    """
    kept, shard = keep(weight) if weight.dtype in HALF_DTYPES else kept_with(weight), local(weight).detach()
    master = None if kept is None else kept.master()
    if kept is None or place_of(incoming) == place_of(shard) or (master is not None and master.is_averaged):
        return
    if kept.saved is not None and kept.saved.was_found:
        kept.saved = replace(kept.saved, was_found=False, last_seen=None)
        _drop_trained_bits(kept)
    elif kept.saved is None and kept.is_resuming and master is not None:
        # The master has been restored already, and must wait for its weight again.
        saved = SavedMaster.of(master)
        values = saved.values if saved.values is None or saved.bits else with_edits(saved.values, shard)
        kept.saved = replace(saved, values=None if values is None else values.to("cpu", copy=True))
        _drop_trained_bits(kept)
    if kept.is_resuming or weight.dtype not in HALF_DTYPES:
        return
    if kept.unrounded is not None and (
        kept.fits_checksum is not None or not _is_rounded_from(incoming, kept.unrounded)
    ):
        kept.unrounded = None
    if kept.fits_checksum is None and _has_trained_bits(kept, shard):
        kept.fits_checksum = checksum_of(shard)
    note_rounding(weight, incoming)
    if master is not None:
        master.tell_steps()


def after_load(weight: Tensor) -> None:
    if (kept := kept_with(weight)) is None:
        return
    if kept.saved is not None or kept.fits_checksum is None:
        settle(weight)
    elif kept.unrounded is None and kept.fits_checksum == checksum_of(local(weight)):
        kept.fits_checksum = None


def _has_trained_bits(kept: Kept, shard: Tensor) -> bool:
    if (stored := kept.stored) is None:
        return False
    return bool((stored != stored.to(shard.dtype)).any() if stored.is_floating_point() else stored.any())


def before_update(weight: Tensor) -> bool:
    """Ends all waiting. Returns whether a step's checkpoint had a master for the weight, and the weight never came."""
    settle(weight)
    if (kept := kept_with(weight)) is None:
        return False
    master, saved = kept.master(), kept.saved
    if master is not None and master.is_averaged:
        return False
    if master is None and weight.dtype in HALF_DTYPES:
        return False  # It is frozen, and its bits wait for the step that is going to train it.
    is_missed = kept.is_resuming and saved is not None and saved.is_recognisable and not saved.was_found
    kept.parked = kept.unrounded = kept.saved = kept.fits_checksum = None
    kept.is_resuming = False
    return is_missed


def note_swap(weight: Tensor) -> None:
    """Swapping a master in or out changes what the parameter holds, which must not be taken for a load or an edit."""
    if (kept := kept_with(weight)) is not None:
        kept.fits_checksum = None
        if kept.saved is not None and kept.saved.last_seen is not None:
            kept.saved.last_seen = checksum_of(local(weight))
