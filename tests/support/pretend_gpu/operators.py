"""The device's kernels other than attention: each of the CPU's, and those that only CUDA has or that differ there."""

import torch

from .dispatch import kernel_of, register

aten = torch.ops.aten
HALF = (torch.bfloat16, torch.float16)
# These have no kernel of the CPU's own. Their common code looks at the device.
BY_DEVICE = {"copy_", "convolution", "convolution_backward", "_grouped_mm"}


def register_those_of_the_cpu():
    """Register the CPU's kernel for each operator that has no CUDA kernel by now."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        name, _, overload = name.partition(".")
        on_cpu = has_kernel(full_name, "CPU") or name in BY_DEVICE
        if namespace == "aten" and on_cpu and not has_kernel(full_name, "CUDA"):
            register(getattr(getattr(aten, name), overload or "default"))


def _register_product(packet):
    """Sum half-precision products in fp32, as cuBLAS does. On most CPUs that is also many times faster."""

    def product(*args, out=None, **scales):
        factors = [value for value in args if isinstance(value, torch.Tensor)]
        if len(dtypes := {factor.dtype for factor in factors[-2:]}) > 1:
            raise RuntimeError(f"expected mat1 and mat2 to have the same dtype, but got {dtypes}")
        dtype = args[-1] if isinstance(args[-1], torch.dtype) else factors[-1].dtype
        if factors[0].dtype not in (dtype, *dtypes):
            raise RuntimeError(f"self and mat2 must have the same dtype, but got {factors[0].dtype} and {dtype}")
        result = packet(*(factor.float() if factor.dtype in HALF else factor for factor in factors), **scales)
        return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)

    for overload in (packet.default, packet.dtype, packet.dtype_out):
        register(overload, product)
    return product


for _packet in (aten.mm, aten.bmm, aten.baddbmm):
    _register_product(_packet)
_addmm = _register_product(aten.addmm)


@kernel_of(aten.addmm_.default)
def _addmm_in_place(total, left, right, **scales):
    return total.copy_(_addmm(total, left, right, **scales))


@kernel_of(aten.histc.default)
def _histogram(values, bins=100, min=0, max=0):
    """CUDA's also takes integers."""
    return torch.histc(values.float(), bins, min, max).to(values.dtype)


@kernel_of(aten._fused_rms_norm.default)
def _rms_norm(x, shape, weight, eps):
    """Compute the norm in fp32, and round once, after the weight."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = (wide.square().mean(_last(shape), keepdim=True) + eps).rsqrt()
    return (wide * rstd * (1 if weight is None else weight)).to(x.dtype).contiguous(), rstd


@kernel_of(aten._fused_rms_norm_backward.default)
def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    normed, grad = x * rstd, grad.to(rstd.dtype)
    scaled = grad if weight is None else grad * weight
    of_x = rstd * (scaled - normed * (scaled * normed).mean(_last(shape), keepdim=True))
    of_weight = (grad * normed).reshape(-1, *shape).sum(0).to(x.dtype) if wanted[1] else None
    return of_x.to(x.dtype) if wanted[0] else None, of_weight


def _last(shape):
    return tuple(range(-len(shape), 0))
