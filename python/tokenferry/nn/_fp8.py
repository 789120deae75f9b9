"""`grouped_linear` with all three products in FP8, or with weights that are stored in FP8.

Each operand that is cast is E4M3, with a power-of-two scale for every vector along the product's inner
dimension. Such values are exact in BF16, so where PyTorch has no grouped FP8 GEMM, the BF16 one takes them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

from .. import _torch_internals as internals
from .._dequantized import BLOCK, Dequantized
from .._engine import Engine
from .._errors import InvalidArgument
from .._results import Dispatched
from . import _grouped, _kernels
from ._quantized import ALIGNMENT, FP8, Operand, Quantized, scales_for

Tensor = torch.Tensor

CAST: Final = "fp8_pow2"
# For block scales or BF16 rows, PyTorch's GEMM needs a pass over the weights, so ours is faster for longer.
_FEW_ROWS_FOR_A_PASS = 128
# Unless two sides of the mean group reach this, PyTorch's GEMM with FP32 sums is three times slower.
_LONG_SIDE = 2048


def check_operands(dtype: torch.dtype, hidden_size: int, intermediate_size: int) -> None:
    if dtype != torch.bfloat16:
        raise InvalidArgument(
            f"fp8 needs bfloat16 parameters or autocast, but the experts compute in {dtype}"
        )
    check_sizes(hidden_size, intermediate_size, None)


def check_sizes(hidden_size: int, intermediate_size: int, capacity: int | None) -> None:
    for name, size, step in (
        ("hidden_size", hidden_size, BLOCK),
        ("intermediate_size", intermediate_size, ALIGNMENT),
        ("capacity", capacity or 0, ALIGNMENT),
    ):
        if size % step:
            raise InvalidArgument(f"{name} is {size}; fp8 needs a multiple of {step}")


def rows_of(got: Dispatched) -> Tensor:
    """`got.dequantized`, left uncomputed even where no gradient is needed."""
    assert got.scales is not None
    return Dequantized(got.x, got.scales) if got._dequantized is None else got._dequantized


def linear_for(weight: Operand, fp8: bool) -> Callable[..., Tensor]:
    """Return the `grouped_linear` that takes `weight`. Only the one for plain weights is ever compiled."""
    if fp8:
        return grouped_linear
    return _dequantizing_linear if isinstance(weight, Quantized) else _grouped.grouped_linear


def grouped_linear(
    x: Tensor, weight: Operand, ends: Tensor, arena: str | None, gradient_arena: str | None, compiled: bool
) -> Tensor:
    return _Linear.apply(x, weight, ends, arena, gradient_arena)


def _dequantizing_linear(
    x: Tensor, weight: Quantized, ends: Tensor, arena: str | None, gradient_arena: str | None, compiled: bool
) -> Tensor:
    return _DequantizingLinear.apply(x, weight, ends, arena, gradient_arena)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Operand, ends: Tensor, arena: str | None, gradient_arena: str | None
    ) -> Tensor:
        ctx.gradient_arena = gradient_arena
        # Backward transposes these casts. From one power of two to another, only subnormals round again.
        rows, matrices = _cast_rows(x, ends), _cast_weight(weight, ends)
        ctx.save_for_backward(
            ends,
            *((matrices.values, matrices.scales) if ctx.needs_input_grad[0] else ()),
            *((rows.values, rows.scales) if ctx.needs_input_grad[1] else ()),
        )
        return _multiply(rows, matrices, ends, arena)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ends, *parts = ctx.saved_tensors
        rows, grad_x, grad_weight = _cast_rows(grad, ends), None, None
        if ctx.needs_input_grad[1]:
            grad_weight = _outer(rows, Quantized(*parts[-2:]), ends)
        if ctx.needs_input_grad[0]:
            grad_x = _multiply(rows, Quantized(*parts[:2]).mT, ends, ctx.gradient_arena)
        return grad_x, grad_weight, None, None, None


class _DequantizingLinear(torch.autograd.Function):
    """The rows keep their dtype. Weights in that dtype live only as long as one product."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Quantized, ends: Tensor, arena: str | None, gradient_arena: str | None
    ) -> Tensor:
        ctx.gradient_arena = gradient_arena
        ctx.save_for_backward(ends, weight.values, weight.scales)
        return _multiply_dequantized(x, weight, ends, arena)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ends, *parts = ctx.saved_tensors
        grad_x = _multiply_dequantized(grad, Quantized(*parts).mT, ends, ctx.gradient_arena)
        return grad_x, None, None, None, None


def _has_fp8_gemm(x: Operand, ends: Tensor, *widths: int) -> bool:
    return (
        _kernels.takes(x, *widths)
        and x.shape[0] > 0
        and 0 < len(ends) <= _grouped._MAX_GROUPS
        and _grouped._architecture(x.device) == _grouped._HOPPER
    )


def _experts_with_rows(ends: Tensor) -> Sequence[int | slice]:
    """On a GPU that is all of them at once, since the host must not wait for the counts."""
    if ends.is_cuda:
        return [slice(None)]
    return [expert for expert, rows in enumerate(_grouped._slices(ends)) if rows.stop > rows.start]


def _parts_of(x: Operand) -> Operand:
    return Quantized(x.payload, x.scales) if isinstance(x, Dequantized) else x


def _cast_rows(x: Tensor, ends: Tensor) -> Quantized:
    rows = _parts_of(x)
    if not _kernels.takes(x, x.shape[1]):
        return Quantized.empty(x.shape, x.device).copy_(x)
    return rows if isinstance(rows, Quantized) and rows.is_per_row else _kernels.cast(rows, ends)


def _cast_weight(weight: Operand, ends: Tensor) -> Quantized:
    """Experts that got no rows may be left uninitialised."""
    if isinstance(weight, Quantized):
        return weight
    if _kernels.takes(weight, *weight.shape[1:]):
        return _kernels.cast(weight, ends)
    out = Quantized.empty(weight.shape, weight.device)
    for expert in _experts_with_rows(ends):
        out[expert].copy_(weight[expert])
    return out


def _linear(x: Tensor, weight: Operand, ends: Tensor, arena: str | None) -> Tensor:
    """`x[group] @ weight[expert].T`."""
    return _multiply(_cast_rows(x, ends), _cast_weight(weight, ends), ends, arena)


def _multiply(a: Quantized, b: Quantized, ends: Tensor, arena: str | None) -> Tensor:
    has_gemm = _has_fp8_gemm(a, ends, *b.shape[1:])
    if _kernels.has_few_rows(a, b, _grouped.FEW_ROWS if has_gemm and b.is_per_row else _FEW_ROWS_FOR_A_PASS):
        return _multiply_few_rows(a, b, ends, arena)
    if not has_gemm:
        return _multiply_dequantized(a.float().bfloat16(), b, ends, arena)
    b = b if b.is_per_row else _kernels.cast(b, ends)
    multiply = functools.partial(
        internals.scaled_grouped_mm,
        a.values,
        b.values.mT,
        a.scales.squeeze(-1),
        b.scales.squeeze(-1),
        ends,
        out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )
    nbytes = a.shape[0] * b.shape[1] * torch.bfloat16.itemsize
    return multiply() if arena is None else Engine.named(arena).memory.produce(multiply, nbytes)


def _multiply_few_rows(x: Operand, weight: Quantized, ends: Tensor, arena: str | None) -> Tensor:
    shape, dtype = (x.shape[0], weight.shape[1]), torch.bfloat16
    out = ends.new_empty(shape, dtype=dtype) if arena is None else Engine.named(arena).empty(shape, dtype)
    return _kernels.multiply_few_rows(x, weight, ends, out)


def _multiply_dequantized(x: Tensor, weight: Quantized, ends: Tensor, arena: str | None) -> Tensor:
    if _kernels.has_few_rows(x, weight, _FEW_ROWS_FOR_A_PASS):
        return _multiply_few_rows(x, weight, ends, arena)
    transposed = not weight.values.is_contiguous()
    stored = weight.mT if transposed else weight
    if x.dtype != torch.float64 and _kernels.takes(stored, stored.shape[2]):
        wide = _kernels.dequantize(stored, ends, x.dtype)
    else:
        wide = torch.empty(stored.shape, dtype=x.dtype, device=x.device)
        for expert in _experts_with_rows(ends):
            wide[expert] = stored[expert].float()
    return _grouped.grouped_linear(x, wide.mT if transposed else wide, ends, arena, None, False)


def _outer(a: Operand, b: Operand, ends: Tensor) -> Tensor:
    """`a[group].T @ b[group]` for each group."""
    if not _has_fp8_gemm(a, ends, a.shape[1], b.shape[1]):
        return _grouped.grouped_outer(
            _rounded_by_group(a.float(), ends), _rounded_by_group(b.float(), ends), ends
        )
    # Unused rows count towards the mean and cost only memory, of which they take at most as much again.
    narrow, wide = sorted((a.shape[1], b.shape[1]))
    length = _LONG_SIDE * len(ends)
    length = length if narrow < _LONG_SIDE <= wide and 2 * a.shape[0] >= length else 0
    (left, left_scales), (right, right_scales) = (
        _kernels.cast_groups(_parts_of(x), ends, length) for x in (a, b)
    )
    return internals.scaled_grouped_mm(
        left, right.T, left_scales, right_scales, _kernels.padded(ends), out_dtype=torch.bfloat16
    )


def _rounded_by_group(x: Tensor, ends: Tensor) -> Tensor:
    rows = torch.arange(len(x), dtype=ends.dtype, device=x.device)
    groups = torch.bucketize(rows, ends, right=True)  # Unused rows form one more.
    peaks = x.new_zeros(len(ends) + 1, x.shape[1])
    peaks.scatter_reduce_(0, groups.unsqueeze(1).expand_as(x), x.abs(), "amax")
    scales = scales_for(peaks)[groups]
    return ((x / scales).to(FP8).float() * scales).bfloat16()
