"""Allocates for the layer's CUDA kernels, which `tokenferry/layer.hpp` describes.

Unused rows, and experts that got no rows, are left uninitialised.
"""

from __future__ import annotations

import torch

from .. import _native
from .._streams import stream_of
from ._quantized import ALIGNMENT, FP8, Operand, Quantized

Tensor = torch.Tensor

_kernels = _native.layer
_PADDING: int = _kernels.group_padding
_VECTOR = 8  # The values that a thread loads at once.


def runs_on(x: Operand) -> bool:
    return x.device.type == "cuda"


def takes(x: Operand, *widths: int) -> bool:
    """Whether the kernels can handle rows of these widths on the device of `x`."""
    return runs_on(x) and all(0 < width <= _kernels.max_width and width % _VECTOR == 0 for width in widths)


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % max(16, _VECTOR * tensor.itemsize) else tensor


def _parts(x: Operand) -> tuple[Tensor, Tensor | None]:
    return (_dense(x.values), x.scales.contiguous()) if isinstance(x, Quantized) else (_dense(x), None)


def _empty_rows(like: Tensor, width: int, cast: bool) -> Operand:
    return Quantized.empty((len(like), width), like.device) if cast else like.new_empty(len(like), width)


def swiglu(gate_up: Tensor, weights: Tensor, ends: Tensor, cast: bool) -> Operand:
    out = _empty_rows(gate_up, gate_up.shape[1] // 2, cast)
    _kernels.swiglu(_dense(gate_up), weights.contiguous(), ends, _parts(out), stream_of(ends))
    return out


def swiglu_backward(
    gate_up: Tensor, weights: Tensor, ends: Tensor, grad: Tensor, cast: bool
) -> tuple[Operand, Tensor]:
    out, grad_weights = _empty_rows(gate_up, gate_up.shape[1], cast), weights.new_empty(len(weights))
    _kernels.swiglu_backward(
        _dense(gate_up), weights.contiguous(), ends, _dense(grad), _parts(out), grad_weights, stream_of(ends)
    )
    return out, grad_weights


def cast(x: Operand, ends: Tensor) -> Quantized:
    """Rows or weights, with a scale for each row. A transposed weight is read where it lies."""
    out = Quantized.empty(x.shape, x.device)
    if len(x.shape) == 3 and (x.values if isinstance(x, Quantized) else x).mT.is_contiguous():
        _kernels.cast_columns(_parts(x.mT), ends, torch.zeros_like(out.scales), _parts(out), stream_of(ends))
    else:
        _kernels.cast_rows(_parts(x), ends, _parts(out), stream_of(ends))
    return out


def dequantize(x: Quantized, ends: Tensor, dtype: torch.dtype) -> Tensor:
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    _kernels.cast_rows(_parts(x), ends, _parts(out), stream_of(ends))
    return out


def cast_groups(x: Operand, ends: Tensor, least_length: int = 0) -> tuple[Tensor, Tensor]:
    """`x.T`, and a scale for each column of each group. Zeros follow each group, so that none is empty."""
    rows, width = x.shape
    length = max((rows // _PADDING + len(ends)) * _PADDING, least_length)
    out = torch.empty(width, length, dtype=FP8, device=x.device)
    peaks = torch.zeros(len(ends) * width, dtype=torch.float32, device=x.device)
    scales = torch.empty_like(peaks)
    _kernels.cast_columns(_parts(x), ends, peaks, (out, scales), stream_of(ends))
    return out, scales


def padded(ends: Tensor) -> Tensor:
    """Return where the groups of `cast_groups` end."""
    return (
        ends // _PADDING + torch.arange(1, len(ends) + 1, dtype=ends.dtype, device=ends.device)
    ) * _PADDING


def has_few_rows(x: Operand, weight: Operand, most: int) -> bool:
    """Whether `multiply_few_rows` takes these, and `x` has room for at most `most` rows of each expert."""
    stored = weight.values if isinstance(weight, Quantized) else weight
    return (
        runs_on(x)
        and x.shape[0] <= most * weight.shape[0]
        and (isinstance(x, Quantized) or x.dtype == torch.bfloat16)
        and stored.dtype in (torch.bfloat16, FP8)
        and stored.is_contiguous()
        and stored.data_ptr() % 16 == 0
        and stored.numel() > 0
        and weight.shape[1] % _VECTOR == weight.shape[2] % ALIGNMENT == 0
    )


def multiply_few_rows(x: Operand, weight: Operand, ends: Tensor, out: Tensor) -> Tensor:
    _kernels.multiply_few_rows(_parts(x), _parts(weight), ends, out, stream_of(ends))
    return out
