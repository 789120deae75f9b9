"""Expert ids and their weights as a boolean map and dense weights, in one kernel each way."""

from __future__ import annotations

from typing import Any

import torch

from . import _native
from . import _torch_internals as internals
from ._errors import InvalidArgument
from ._streams import stream_of

Tensor = torch.Tensor

_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_MAX_EXPERTS = 1 << 24


class _ShapeMismatch(InvalidArgument, AssertionError):
    """Also what Megatron-Core's function of the same purpose raises."""


def indices_to_multihot(indices: Tensor, probs: Tensor, num_local_experts: int) -> tuple[Tensor, Tensor]:
    """Return a boolean map and dense probabilities, both `[rows, num_local_experts]`.

    A slot whose id lies in `[0, num_local_experts)` sets the map and copies its probability. Other
    slots are skipped, and everything else is False and 0. Of repeated ids in a row the last one wins,
    and only it gets a gradient. Differentiable in `probs`; never waits on the host.

    Args:
        indices: Integer `[rows, top_k]`, such as the ids that a "by_token" dispatch returns.
        probs: Floating-point `[rows, top_k]` on the same device. The result has its dtype.
        num_local_experts: Columns of the results.
    """
    _check(indices, probs, num_local_experts)
    if _is_traced(indices, probs):
        return _scatter_op(indices, probs, num_local_experts)
    if probs.requires_grad and torch.is_grad_enabled():
        return _Scatter.apply(indices, probs, num_local_experts)
    return _scatter(indices, probs, num_local_experts)


def _check(indices: Tensor, probs: Tensor, experts: int) -> None:
    call = "[indices_to_multihot]"
    if not isinstance(indices, Tensor) or not isinstance(probs, Tensor):
        raise InvalidArgument(
            f"{call} indices is a {type(indices).__name__} and probs a {type(probs).__name__}; "
            "expected two tensors"
        )
    if indices.dim() != 2 or indices.shape != probs.shape:
        raise _ShapeMismatch(
            f"{call} indices has shape {list(indices.shape)} and probs {list(probs.shape)}; "
            "expected [rows, top_k] for both"
        )
    if indices.dtype not in _INDEX_DTYPES:
        raise InvalidArgument(f"{call} indices has dtype {indices.dtype}; expected an integer dtype")
    if not probs.dtype.is_floating_point:
        raise InvalidArgument(f"{call} probs has dtype {probs.dtype}; expected a floating-point dtype")
    if indices.device != probs.device:
        raise InvalidArgument(f"{call} indices is on {indices.device} but probs is on {probs.device}")
    if not isinstance(experts, (int, torch.SymInt)) or not 0 <= experts <= _MAX_EXPERTS:
        raise InvalidArgument(f"{call} num_local_experts is {experts!r}; expected 0 to {_MAX_EXPERTS}")


def _is_traced(indices: Tensor, values: Tensor) -> bool:
    """Whether PyTorch has to see the call. A registered operation costs more host time than the kernel."""
    return (
        torch.compiler.is_compiling()
        or type(indices) is not Tensor
        or type(values) is not Tensor
        or indices.is_meta
        or internals.count_modes() > 0
    )


def _scatter_outputs(indices: Tensor, probs: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    shape = (indices.shape[0], experts)
    return probs.new_empty(shape, dtype=torch.bool), probs.new_empty(shape)


def _scatter(indices: Tensor, probs: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    chosen, dense = _scatter_outputs(indices, probs, experts)
    _native.multihot_scatter(indices, probs.resolve_neg(), chosen, dense, stream_of(probs))
    return chosen, dense


def _gather_output(indices: Tensor, dense: Tensor) -> Tensor:
    return dense.new_empty(indices.shape)


def _gather(indices: Tensor, dense: Tensor) -> Tensor:
    probs = _gather_output(indices, dense)
    _native.multihot_gather(indices, dense.resolve_neg(), probs, stream_of(dense))
    return probs


def _save_indices(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[0])
    # Otherwise every backward pass would first fill a gradient for the boolean map.
    ctx.set_materialize_grads(False)


def _scatter_backward(ctx: Any, _: None, gradient: Tensor | None) -> tuple[None, Tensor | None, None]:
    if gradient is None:
        return None, None, None
    (indices,) = ctx.saved_tensors
    gather = _gather_op if torch.is_grad_enabled() or _is_traced(indices, gradient) else _gather
    return None, gather(indices, gradient), None


def _save_indices_and_width(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.experts = inputs[1].shape[1]


def _gather_backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
    return None, _scatter_op(ctx.saved_tensors[0], gradient, ctx.experts)[1]


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, probs: Tensor, experts: int) -> tuple[Tensor, Tensor]:
        _save_indices(ctx, (indices,), None)
        return _scatter(indices, probs, experts)

    backward = staticmethod(_scatter_backward)


_scatter_op = torch.library.custom_op("tokenferry::multihot_scatter", _scatter, mutates_args=())
_scatter_op.register_fake(_scatter_outputs)
_scatter_op.register_autograd(_scatter_backward, setup_context=_save_indices)

_gather_op = torch.library.custom_op("tokenferry::multihot_gather", _gather, mutates_args=())
_gather_op.register_fake(_gather_output)
_gather_op.register_autograd(_gather_backward, setup_context=_save_indices_and_width)
