"""`plan`, `dispatch` and `combine` as `torch.library` operations. Absent results are empty tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._errors import InvalidArgument
from .._plan import Plan, Routing
from .member import SHAPE_SCHEMA, Member, PlanShape, may_use_arena
from .ordering import make_collective

Tensor = torch.Tensor

library = torch.library.Library("tokenferry", "FRAGMENT")


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any], collective: bool = False) -> Any:
    name = library.define(schema)
    library.impl(name, real, "CompositeExplicitAutograd")
    operation = getattr(torch.ops.tokenferry, name).default
    fake = make_collective(operation, fake) if collective else fake
    torch.library.register_fake(operation, fake, lib=library)
    return operation


def differentiate(
    operation: Any, count: int, setup: Callable[..., None], formula: Callable[..., Any]
) -> None:
    """Give the first `count` arguments of `operation` the gradients that `formula` returns.

    This is `torch.library.register_autograd`, whose cost per call grows with the square of the
    number of arguments and would here be several times that of the call itself.
    """

    def run(keys: Any, inputs: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operation.redispatch(keys & torch._C._after_autograd_keyset, *inputs)

    def forward(ctx: Any, *arguments: Any) -> Any:
        keys, inputs = arguments[-1]
        output = run(keys, inputs)
        setup(ctx, inputs, output)
        return output

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip((*formula(ctx, *gradients), None), ctx.needs_input_grad, strict=True)
        return tuple(gradient if needed else None for gradient, needed in pairs)

    name = operation.overloadpacket.__name__
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def kernel(keys: Any, *inputs: Any) -> Any:
        if needs_gradient(*inputs[:count]):
            return function.apply(*inputs[:count], (keys, inputs))
        return run(keys, inputs)

    library.impl(name, kernel, "Autograd", with_keyset=True)


def needs_gradient(*inputs: Any) -> bool:
    if torch.is_grad_enabled():
        for value in inputs:
            if value is not None and getattr(value, "requires_grad", False):
                return True
    return False


def _existing_plan(member: Member, storage: Tensor, shape: PlanShape) -> Plan:
    return Plan(member.native_plan(storage, shape), storage, None)


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.float32) if tensor is None else tensor


def _plan(experts: Tensor, *fields: Any) -> Tensor:
    shape = PlanShape(*fields)
    member = Member.named(shape.group)
    return member.adopt(member.engine.plan(shape.routing(experts)), shape)._storage


def _fake_plan(experts: Tensor, *fields: Any) -> Tensor:
    shape = PlanShape(*fields)
    if shape.exact:
        raise InvalidArgument("tracing needs a routing with a capacity or an expert_stride")

    def words(tokens: int) -> int:
        return _native.plan_words(shape.ranks, shape.rank, tokens, int(shape.top_k), int(shape.experts))

    # The size is affine in the token count, which can therefore stay symbolic.
    return experts.new_empty(words(0) + shape.tokens * (words(1) - words(0)), dtype=torch.int32)


def _plan_field(storage: Tensor, name: str, *fields: Any) -> Tensor:
    shape = PlanShape(*fields)
    return _existing_plan(Member.named(shape.group), storage, shape)._field(name).clone()


def _fake_plan_field(storage: Tensor, name: str, *fields: Any) -> Tensor:
    shape = PlanShape(*fields)
    lengths = {
        "expert_counts": shape.local_experts,
        "expert_offsets": shape.local_experts + 1,
        "rank_offsets": shape.ranks + 1,
        "overflow": 1,
    }
    return storage.new_empty(lengths[name])


def _dispatch(
    x: Tensor,
    weights: Tensor | None,
    anchor: Tensor | None,
    scales: Tensor | None,
    route: Tensor,
    planned: bool,
    ids: bool,
    cast: Any,
    column_major_scales: bool,
    zero_padding: bool,
    zero_tail: bool,
    sms: int | None,
    compiled: bool,
    *fields: Any,
) -> tuple[Tensor, ...]:
    """`route` is a plan's storage if `planned`, else the routing's experts.

    `anchor` and the last result, an empty link, carry no data: they are edges for autograd.
    """
    shape = PlanShape(*fields)
    member = Member.named(shape.group)
    target: Plan | Routing = _existing_plan(member, route, shape) if planned else shape.routing(route)
    got = member.engine.dispatch(
        x,
        target,
        scales=scales,
        weights=weights,
        cast=cast,
        column_major_scales=column_major_scales,
        zero_padding=zero_padding,
        zero_tail=zero_tail,
        ids=ids,
        arena_outputs=may_use_arena(compiled),
        sms=sms,
    )
    storage = None if planned else member.adopt(got.plan, shape)._storage
    return got.x, *(_or_empty(result, x) for result in (got.weights, got.scales, got.ids, storage, None))


def _fake_dispatch(
    x: Tensor,
    weights: Tensor | None,
    anchor: Tensor | None,
    scales: Tensor | None,
    route: Tensor,
    planned: bool,
    ids: bool,
    cast: Any,
    column_major_scales: bool,
    zero_padding: bool,
    zero_tail: bool,
    sms: int | None,
    compiled: bool,
    *fields: Any,
) -> tuple[Tensor, ...]:
    shape = PlanShape(*fields)
    storage = _fake_plan(route, *fields)
    rows: Any = (shape.rows,) if shape.expert_stride is None else (shape.local_experts, shape.expert_stride)
    hidden = x.shape[-1]
    if weights is not None:
        weights = weights.new_empty(rows if shape.by_expert else (*rows, shape.columns))
    if cast == "fp8_ue8m0":
        scales = x.new_empty((0, (hidden + 511) // 512), dtype=torch.int32)
    elif cast is not None:
        scales = x.new_empty((0, (hidden + 127) // 128), dtype=torch.float32)
    if scales is not None:
        scales = _fake_scales(scales, rows, column_major_scales)
    local_ids = None
    if ids and not shape.by_expert:
        local_ids = x.new_empty((*rows, shape.top_k), dtype=torch.int32 if shape.from_map else shape.id_dtype)
    results = (weights, scales, local_ids, None if planned else storage, None)
    received = x.new_empty((*rows, hidden), dtype=x.dtype if cast is None else torch.float8_e4m3fn)
    return received, *(_or_empty(result, x) for result in results)


def _fake_scales(sent: Tensor, rows: tuple[int, ...], column_major: bool) -> Tensor:
    width = sent.shape[-1]
    if not column_major:
        return sent.new_empty((*rows, width))
    strides = (1, (rows[0] + 3) // 4 * 4) if len(rows) == 1 else (width * rows[1], 1, rows[1])
    return sent.new_empty_strided((*rows, width), strides)


def _combine(
    x: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    values: Tensor | None,
    link: Tensor | None,
    storage: Tensor,
    order: Any,
    partial_sums: bool,
    sms: int | None,
    compiled: bool,
    *fields: Any,
) -> tuple[Tensor, Tensor]:
    shape = PlanShape(*fields)
    member = Member.named(shape.group)
    summed = member.engine.combine(
        x,
        _existing_plan(member, storage, shape),
        weights=weights,
        bias=bias,
        values=values,
        order=order,
        partial_sums=partial_sums,
        sms=sms,
    )
    return summed.x, _or_empty(summed.values, x)


def _fake_combine(
    x: Tensor, weights: Tensor | None, bias: Tensor | None, values: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    shape = trailing_shape(rest)
    returned = None if values is None else values.new_empty((shape.tokens, shape.columns))
    return x.new_empty((shape.tokens, x.shape[-1])), _or_empty(returned, x)


def trailing_shape(arguments: tuple[Any, ...]) -> PlanShape:
    return PlanShape(*arguments[-len(PlanShape._fields) :])


plan = define(f"plan(Tensor experts, {SHAPE_SCHEMA}) -> Tensor", _plan, _fake_plan, collective=True)
define(f"plan_field(Tensor storage, str name, {SHAPE_SCHEMA}) -> Tensor", _plan_field, _fake_plan_field)
dispatch = define(
    "dispatch(Tensor x, Tensor? weights, Tensor? anchor, Tensor? scales, Tensor route, bool planned, "
    "bool ids, str? cast, bool column_major_scales, bool zero_padding, bool zero_tail, int? sms, "
    f"bool compiled, {SHAPE_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _dispatch,
    _fake_dispatch,
    collective=True,
)
combine = define(
    "combine(Tensor x, Tensor? weights, Tensor? bias, Tensor? values, Tensor? link, Tensor storage, "
    f"str order, bool partial_sums, int? sms, bool compiled, {SHAPE_SCHEMA}) -> (Tensor, Tensor)",
    _combine,
    _fake_combine,
    collective=True,
)
