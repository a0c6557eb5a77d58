"""Where CUDA's kernels are stricter than the CPU's, or work otherwise, according to torch's source."""

from functools import partial

import torch

from ampstep.tensors.layout import is_dense, same_order


def takes_fast_path(*lists, dtypes_may_differ=False):
    """Whether CUDA runs these lists in one kernel. Else a `_foreach` call loops, and a fused optimizer raises."""
    lists = [each for each in lists if each]
    first = lists[0][0]
    for tensors in lists:
        dtype = tensors[0].dtype if dtypes_may_differ else first.dtype
        for tensor, partner in zip(tensors, lists[0], strict=True):
            if (tensor.device, tensor.dtype, tensor.layout) != (first.device, dtype, torch.strided):
                return False
            if not (is_dense(tensor) and same_order(tensor, partner)):
                return False
    return True


def _foreach_copy(targets, sources, non_blocking=False):
    if len({target.dtype for target in targets}) > 1 and len({each.device for each in (*targets, *sources)}) == 1:
        raise RuntimeError("_foreach_copy_ got destinations of several dtypes, which corrupts memory before torch 2.11")
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


def _addmm_in_dtype(total, left, right, dtype, *, beta=1, alpha=1, out):
    """Only CUDA has it, and TRL's loss calls it."""
    return out.copy_(torch.addmm(total.to(dtype), left.to(dtype), right.to(dtype), beta=beta, alpha=alpha))


def _foreach_norm(tensors, order=2, dtype=None):
    """CUDA sums in a tree, which is far more exact than the CPU's running sum, and overflows just the same."""
    norms = []
    for tensor in tensors:
        result_dtype, wide = (dtype or tensor.dtype).to_real(), torch.promote_types(tensor.dtype, torch.float64)
        # CUDA makes no wide copy of the tensor, so one must not count in a test's peak memory.
        norm, *more = (torch.linalg.vector_norm(part.to(wide), order) for part in tensor.reshape(-1).split(2**20))
        norm = torch.linalg.vector_norm(torch.stack([norm, *more]), order) if more else norm
        if order == 2 and result_dtype is not torch.float64:
            norm = torch.where(norm.square().float().isinf(), torch.inf, norm)
        norms.append(norm.to(result_dtype))
    return norms


def _fused_adam(decouples, *lists, lr, beta1, beta2, weight_decay, eps, amsgrad, maximize, **scaling):
    """Unlike the CPU's, it rounds the betas to fp32, and squares a gradient before it multiplies by `1 - beta2`."""
    *lists, counts = lists
    grad_scale, found_inf, first = scaling.get("grad_scale"), scaling.get("found_inf"), lists[0][0]
    if not takes_fast_path(*lists):
        raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")
    if isinstance(lr, torch.Tensor) and lr.is_cpu:
        lr = float(lr)
    for number in (*counts, lr, grad_scale, found_inf):
        if isinstance(number, torch.Tensor) and (number.device, number.dtype) != (first.device, torch.float32):
            raise RuntimeError(f"fused Adam reads its numbers as fp32 on {first.device}, and got {number!r}")
    wide = torch.promote_types(first.dtype, torch.float32)
    beta1, beta2 = (torch.tensor(beta, dtype=wide, device="cpu").item() for beta in (beta1, beta2))
    goes = None if found_inf is None else found_inf.reshape(()) != 1

    def store(tensor, value):
        # Through .data, since the kernel leaves the version counters alone.
        tensor.data.copy_(value if goes is None else torch.where(goes, value, tensor))

    for count, *tensors in zip(counts, *filter(None, lists), strict=True):
        weight, grad, mean, square, *largest = (each.to(wide) for each in tensors)
        if grad_scale is not None:
            grad = grad / grad_scale.reshape(())
            store(tensors[1], grad)
        grad = -grad if maximize else grad
        if weight_decay and decouples:
            weight = weight - lr * weight_decay * weight
        elif weight_decay:
            grad = grad + weight_decay * weight
        squared = grad * grad
        mean = beta1 * mean + (1 - beta1) * grad
        square = beta2 * square + torch.where(squared.isinf(), torch.nan, (1 - beta2) * squared)
        state = [mean, square, *(torch.maximum(each, square) for each in largest if amsgrad)]
        unbiased = state[-1].sqrt() / (1 - beta2 ** count.to(wide)).sqrt()
        store(tensors[0], weight - lr / (1 - beta1 ** count.to(wide)) * mean / (unbiased + eps))
        for tensor, value in zip(tensors[2:], state, strict=False):
            store(tensor, value)


def graphed(module, sample_args):
    """All that matters here of a CUDA graph: each backward pass returns its gradients in the same memory."""
    for parameter in module.parameters():
        static = torch.empty_like(parameter, requires_grad=False)
        parameter.register_hook(lambda gradient, static=static: static.copy_(gradient).detach())
    return module


def register():
    """The kernels last as long as what this returns."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_foreach_copy_", _foreach_copy, "CUDA")
    if "dtype_out" in torch.ops.aten.addmm.overloads():
        library.impl("addmm.dtype_out", _addmm_in_dtype, "CUDA")
    library.impl("_foreach_norm.Scalar", _foreach_norm, "CUDA")
    for name, decouples in (("_fused_adam_", False), ("_fused_adamw_", True)):
        for overload in (name, f"{name}.tensor_lr"):
            library.impl(overload, partial(_fused_adam, decouples), "CUDA", allow_override=True)
    return library
