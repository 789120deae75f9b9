"""How groups and plans cross `torch.library` operations, which take only tensors and plain values."""

from __future__ import annotations

import itertools
import sys
import weakref
from typing import Any, ClassVar, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from .. import _native
from .._engine import Engine
from .._errors import InvalidArgument
from .._plan import Plan, Routing

Tensor = torch.Tensor

_MAX_TOP_K = _native.limits["top_k"]


class PlanShape(NamedTuple):
    """A routing without its data. The properties are those of the native plan that it will give."""

    group: str
    rank: int
    ranks: int
    tokens: int
    columns: int
    id_dtype: torch.dtype
    num_experts: int | None
    layout: Any
    alignment: int
    capacity: int | None
    expert_stride: int | None
    max_tokens: int | None
    map_top_k: int | None

    @property
    def by_expert(self) -> bool:
        return self.layout == "by_expert"

    @property
    def exact(self) -> bool:
        return self.capacity is None and self.expert_stride is None

    @property
    def from_map(self) -> bool:
        return self.id_dtype == torch.bool

    @property
    def experts(self) -> int:
        return self.columns if self.num_experts is None else self.num_experts

    @property
    def top_k(self) -> int:
        if not self.from_map:
            return self.columns
        return min(self.columns, _MAX_TOP_K if self.map_top_k is None else self.map_top_k)

    @property
    def local_experts(self) -> int:
        return (self.experts + self.ranks - 1 - self.rank) // self.ranks

    @property
    def rows(self) -> int | None:
        return self.capacity if self.expert_stride is None else self.local_experts * self.expert_stride

    def routing(self, experts: Tensor) -> Routing:
        return Routing(
            experts,
            self.num_experts,
            layout=self.layout,
            alignment=self.alignment,
            capacity=self.capacity,
            expert_stride=self.expert_stride,
            max_tokens=self.max_tokens,
            top_k=self.map_top_k,
        )


# The fields of PlanShape, with which the arguments of every operation on a plan end.
SHAPE_SCHEMA = (
    "str group, int rank, int ranks, SymInt tokens, SymInt columns, ScalarType id_dtype, "
    "SymInt? num_experts, str layout, SymInt alignment, SymInt? capacity, SymInt? expert_stride, "
    "SymInt? max_tokens, SymInt? map_top_k"
)


class GroupPlan(Plan):
    """A plan that `torch.compile` can trace: a tensor and a shape, bound to the engine when needed."""

    __slots__ = ("_bound", "_link", "_shape")

    def __init__(
        self, storage: Tensor, shape: PlanShape, native: Any = None, origins: Tensor | None = None
    ) -> None:
        self._storage = storage
        self._shape = shape
        self._bound = native
        self._origins = origins
        # An empty output of the differentiable dispatch that awaits its combine.
        self._link: Tensor | None = None

    @property
    def _native(self) -> Any:  # type: ignore[override]
        if is_dynamo_compiling() and not self._shape.exact:
            return self._shape
        if self._bound is None:
            self._bound = Member.named(self._shape.group).native_plan(self._storage, self._shape)
        return self._bound

    def _field(self, name: str) -> Tensor:
        if is_dynamo_compiling() and not self._shape.exact:
            return torch.ops.tokenferry.plan_field(self._storage, name, *self._shape)
        return super()._field(name)


class Member:
    """An engine under a name by which operations find it, and the host side of its plans."""

    _all: ClassVar[weakref.WeakValueDictionary[str, Member]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.name = f"group{next(self._numbers)}"
        self._templates: dict[PlanShape, Any] = {}
        self._all[self.name] = self

    @classmethod
    def named(cls, name: str) -> Member:
        member = cls._all.get(name)
        if member is None:
            raise InvalidArgument("the group was dropped; keep it until its last backward pass has run")
        return member

    def shape_of(self, routing: Routing) -> PlanShape:
        experts = routing.experts
        tokens, columns = experts.shape
        return PlanShape(
            self.name,
            self.engine.rank,
            self.engine.size,
            tokens,
            columns,
            experts.dtype,
            routing.num_experts,
            routing.layout,
            routing.alignment,
            routing.capacity,
            routing.expert_stride,
            routing.max_tokens,
            routing.top_k,
        )

    def adopt(self, plan: Plan, shape: PlanShape) -> GroupPlan:
        """Take a new plan from the engine, so that `native_plan` can later find it from its storage."""
        if shape.exact:
            # It has counts on the host, so it stays with its memory, which no compiler ever copies.
            plan._storage.untyped_storage()._tokenferry_plan = plan._native  # type: ignore[attr-defined]
        else:
            self._templates[shape] = plan._native
        return GroupPlan(plan._storage, shape, plan._native, plan._origins)

    def native_plan(self, storage: Tensor, shape: PlanShape) -> Any:
        if shape.exact:
            return storage.untyped_storage()._tokenferry_plan  # type: ignore[attr-defined]
        return self._templates[shape].with_storage(storage)


def may_use_arena(compiled: bool) -> bool:
    """Inductor's CUDA graphs reject outputs outside their own pool; it loads this module only for them."""
    return not (compiled and "torch._inductor.cudagraph_trees" in sys.modules)
