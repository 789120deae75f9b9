"""The C++ engine with every option, on PyTorch tensors. `Group` and the DeepEP adapters sit on it."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch

from . import _native
from ._environment import is_set
from ._errors import Error, InvalidArgument
from ._memory import Memory, Spec
from ._plan import Layout, Plan, Routing
from ._ranks import all_gather_object, resolve_device, resolve_ranks
from ._results import Combined, Dispatched
from ._streams import Event
from ._trace import traced

Tensor = torch.Tensor
Cast = Literal["fp8", "fp8_pow2", "fp8_ue8m0"]
Order = Literal["rank", "column"]

_native.set_framework(
    torch.utils.dlpack.to_dlpack, (torch.int32, torch.int64, torch.float32, torch.float8_e4m3fn)
)


class Collective:
    """Keeps ranks in step when Python code raises before it reaches the engine.

    If the block raises and no call was made inside it, peers are told that this rank rejected the call.
    """

    __slots__ = ("_calls", "_engine")

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __enter__(self) -> None:
        self._calls = self._engine.native.calls

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._engine.recover(self._calls)


class Engine:
    """One rank of a group. See `Group` for the constructor's arguments.

    `tuning` overrides the engine's thresholds, in bytes; it must be the same on all ranks:

    - "eager_bytes": a dispatch whose tokens take at most this goes through the mailbox.
    - "small_batch_bytes": up to this, "by_expert" moves every choice and has no second stage.
    - "round_bytes": token bytes per rank in one round of a staged or two-stage call.
    - "shelved_bytes": a combine input outside the arena of at most this is copied whole, in no rounds.

    A node is a run of consecutive ranks on one machine; `node_sizes` lists their sizes. `ranks_per_node`,
    or else TOKENFERRY_RANKS_PER_NODE, cuts each machine into nodes of at most that many ranks.
    """

    def __init__(
        self,
        process_group: Any = None,
        *,
        device: torch.device | str | None = None,
        timeout: float = 100.0,
        sms: int | None = None,
        arena_bytes: int | None = None,
        staging_bytes: int | None = None,
        mailbox_bytes: int | None = None,
        mask_on_timeout: bool = False,
        tuning: dict[str, int] | None = None,
        ranks_per_node: int | None = None,
    ) -> None:
        self.process_group = ranks = resolve_ranks(process_group)
        self.rank: int = ranks.rank()
        self.size: int = ranks.size()
        self.device = resolve_device(device)
        self.on_gpu = self.device.type == "cuda"
        # Fills every new output with 0xFF, so that tests notice what was never written.
        self.poison = is_set("TOKENFERRY_POISON")
        self._index: int = self.device.index if self.on_gpu else -1
        self.stream = torch.cuda.Stream(self.device, priority=-1) if self.on_gpu else None
        self.native = _native.Group(
            self.rank,
            self.size,
            lambda blob: all_gather_object(ranks, blob),
            self._index,
            timeout,
            sms,
            arena_bytes,
            staging_bytes,
            mailbox_bytes,
            mask_on_timeout,
            tuning or {},
            ranks_per_node,
            _packaged_ucx(),
        )
        self.node_sizes: list[int] = self.native.node_sizes
        self.memory = Memory(self.native, self.device)
        self.native = traced(self.native, self.rank, self.device)
        self._in_flight: dict[int, object] = {}

    def collective(self) -> Collective:
        """Return a context manager for argument checks that precede a collective call."""
        return Collective(self)

    def recover(self, calls_before: int) -> None:
        """Put the group in order after an exception."""
        if self.memory.closed:
            return
        if self.native.calls == calls_before:
            self.native.reject(self._current_stream())
        self.memory.after_failure()

    def plan(
        self,
        routing: Routing,
        *,
        add_counts: Tensor | None = None,
        sms: int | None = None,
        asynchronous: bool = False,
        after: Event | None = None,
    ) -> Plan:
        """Exchange counts. On return the current stream may use the plan."""

        def call(made: dict[str, Tensor], stream: int) -> Any:
            allocate = functools.partial(self._allocate, made, False)
            return self.native.plan(routing, allocate, add_counts, sms, stream)

        inputs = (getattr(routing, "experts", None), add_counts)
        native, made, event = self._run(call, inputs, asynchronous, after, None)
        if event is not None:
            event.wait()
        return Plan(native, made["plan"], None)

    def dispatch(
        self,
        x: Tensor,
        plan: Plan | Routing,
        # Pass these by name. Keyword-only defaults would cost a microsecond.
        scales: Tensor | None = None,
        weights: Tensor | None = None,
        aux_weights: Tensor | None = None,
        cast: Cast | None = None,
        column_major_scales: bool = False,
        zero_padding: bool = False,
        zero_tail: bool = False,
        layout: Layout | None = None,
        ids: bool = True,
        mask_weights: bool = True,
        sources: bool = False,
        source_stride: int = 0,
        origins: bool = False,
        out: Tensor | None = None,
        scatter_out: Tensor | None = None,
        arena_outputs: bool = True,
        add_counts: Tensor | None = None,
        hybrid: bool = True,
        wait_cycles: Tensor | None = None,
        crossed_bytes: Tensor | None = None,
        mailbox: bool = False,
        split: bool = False,
        sms: int | None = None,
        asynchronous: bool = False,
        after: Event | None = None,
        also_after: Event | None = None,
    ) -> Dispatched:
        """`Group.dispatch`, with these further options (K is top-k, R the number of ranks):

        aux_weights: A second payload like `weights`; arrives as `_aux_weights`.
        zero_tail: Zero the rows between the last real one (or the last group) and the capacity.
        layout: "by_token" uses a "by_expert" plan for a "by_token" transfer. With a capacity its rows
            are R * `max_tokens` if the routing gave that, else the capacity.
        ids: Whether a "by_token" call returns ids. They have the routing's dtype, int32 for a map.
        mask_weights: False delivers the source's whole row of weights in "by_token".
        sources: Return `_sources`, int32 with one row per received token (as many rows as "by_token"
            has) and K + 2 columns: source rank * `source_stride` + source token; source rank * K + the
            last column routed here; then each column's "by_expert" row or -1 (all -1 for a
            "by_token" plan).
        origins: Return `_origins`, int32 `[2, rows]`: each real row's source token, and its source
            rank * 256 + column. A plan made by such a call, or by a mailbox call, keeps them, and
            only such a plan serves a mailbox combine.
        scatter_out: For a "by_token" transfer on a "by_expert" plan, `[plan.num_rows, hidden]`, which
            also gets each row at its "by_expert" places.
        arena_outputs: False returns ordinary tensors, and the rows are staged.
        add_counts: int32 `[L]`; a call that plans adds the choices of each local expert to it.
        hybrid: Across nodes, a token goes to each node once and fans out there. False sends it to each
            rank, as mailbox calls always do. The results are the same; ranks must agree on it.
        wait_cycles: int64 `[R]`; the time waited for each peer is added (GPU cycles, CPU nanoseconds).
        crossed_bytes: int64 `[1]`; the bytes of rows and scales that this rank moved to or from
            other ranks are added.
        mailbox: Go through the mailbox, which never waits for a peer to send and needs no arena.
            `split` implies it.
        also_after: A further event to wait for.
        """
        cached = isinstance(plan, Plan)
        options = (
            scales, weights, aux_weights, cast, column_major_scales, zero_padding, zero_tail, layout, ids,
            mask_weights, sources, source_stride, origins, out, scatter_out, add_counts, hybrid, wait_cycles,
            crossed_bytes, mailbox, split, sms,
        )  # fmt: skip
        routes = plan._native if cached else plan  # type: ignore[union-attr]

        def call(made: dict[str, Tensor], stream: int) -> Any:
            allocate = functools.partial(self._allocate, made, arena_outputs)
            return self.native.dispatch(_dense_rows(x), routes, allocate, *options, stream)

        routed = plan._storage if cached else getattr(plan, "experts", None)  # type: ignore[union-attr]
        inputs = (x, routed, scales, weights, aux_weights, out, scatter_out, add_counts, wait_cycles)
        (native, ticket), made, event = self._run(call, inputs, asynchronous, after, also_after, split)
        get = made.get
        return Dispatched(
            made["x"] if out is None else out,
            plan if cached else Plan(native, made["plan"], get("origins")),  # type: ignore[arg-type]
            get("scales"),
            get("ids"),
            get("weights"),
            event,
            self._receiver(ticket, (inputs, made)) if split else None,
            get("aux_weights"),
            get("sources"),
            get("origins"),
        )

    def combine(
        self,
        x: Tensor,
        plan: Plan,
        *,
        weights: Tensor | None = None,
        bias: Tensor | Sequence[Tensor | None] | None = None,
        values: Tensor | None = None,
        sum_values: bool = False,
        order: Order = "rank",
        partial_sums: bool = True,
        node_sums: bool | None = None,
        active: Tensor | None = None,
        layout: Layout | None = None,
        out: Tensor | None = None,
        wait_cycles: Tensor | None = None,
        crossed_bytes: Tensor | None = None,
        mailbox: bool = False,
        split: bool = False,
        sms: int | None = None,
        asynchronous: bool = False,
        after: Event | None = None,
        also_after: Event | None = None,
    ) -> Combined:
        """`Group.combine`, with these further options, and those of `dispatch` with the same names:

        bias: May be a pair; the sum starts from 0 + bias[0] + bias[1].
        sum_values: For "by_token": `values` rows, of any width, are summed over ranks like `x`.
        node_sums: Across nodes, first sum each node's terms, this rank's node included, in `order`, and
            round that; one row per node then crosses the network. The sum takes the place of the node's
            last column, or of its ranks. False sends the terms from rank to rank. Default: `partial_sums`,
            unless this is a mailbox call, which cannot have it. No effect on one node.
        active: Integer `[tokens, top_k]`; columns that are negative here are left out.
        """
        biases = tuple(bias) if isinstance(bias, (tuple, list)) else (bias,)
        # Copies must be made on the call's stream, and live as long as its other operands.
        dense: list[Any] = []

        def call(made: dict[str, Tensor], stream: int) -> Any:
            if not isinstance(plan, Plan):
                raise InvalidArgument(f"[combine] plan is a {type(plan).__name__}; expected a Plan")
            dense.extend(map(_dense_rows, (x, *biases)))
            return self.native.combine(
                dense[0],
                plan._native,
                functools.partial(self._allocate, made, False),
                weights,
                tuple(dense[1:]),
                values,
                sum_values,
                order,
                partial_sums,
                node_sums,
                active,
                layout,
                out,
                wait_cycles,
                crossed_bytes,
                mailbox,
                split,
                sms,
                stream,
            )

        tables = (plan._storage, plan._origins) if isinstance(plan, Plan) else ()
        inputs = (x, weights, values, active, out, wait_cycles, *biases, *tables)
        ticket, made, event = self._run(call, inputs, asynchronous, after, also_after, split)
        return Combined(
            made["x"] if out is None else out,
            made.get("values"),
            event,
            self._receiver(ticket, (inputs, dense, made)) if split else None,
        )

    def check_routing_size(self, topk_idx: Tensor, num_experts: int) -> int:
        """Refuse sizes past the limits before a table is allocated for them. Returns the tokens."""
        self.native.local_experts(num_experts)
        tokens, top_k = topk_idx.shape if isinstance(topk_idx, Tensor) and topk_idx.dim() == 2 else (0, 1)
        limit = _native.limits["selections"] // max(top_k, 1)
        if tokens > limit:
            raise InvalidArgument(f"topk_idx has {tokens} tokens; with top_k = {top_k} the limit is {limit}")
        return tokens

    def count_routing(self, topk_idx: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
        """Count this rank's own choices, on the current stream and with no exchange.

        Returns int32 tokens per rank, int32 choices per expert, and bool `[tokens, ranks]`.
        """
        tokens = self.check_routing_size(topk_idx, num_experts)
        counts = (
            torch.empty(self.size, dtype=torch.int32, device=self.device),
            torch.empty(num_experts, dtype=torch.int32, device=self.device),
            torch.empty(tokens, self.size, dtype=torch.bool, device=self.device),
        )
        if self.poison:
            for tensor in counts:
                _poison(tensor)
        self.native.count_routing(topk_idx, *counts, self._current_stream())
        return counts

    def barrier(self) -> None:
        """Make the current stream wait until every rank's has reached its barrier."""
        self._run(lambda _, stream: self.native.barrier(stream), (), False, None, None)

    def call(self, name: str, *arguments: Any) -> Any:
        """Make the native collective call `name` on the current stream."""
        with self.collective():
            return getattr(self.native, name)(*arguments, self._current_stream())

    def call_aside(self, name: str, *arguments: Any) -> Any:
        """The same for a call that is not collective."""
        try:
            return getattr(self.native, name)(*arguments, self._current_stream())
        except BaseException:
            self.recover(-1)
            raise

    def output(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a tensor for such a call to fill."""
        # On the CPU the arena keeps its pages, which large ordinary tensors would fault in every time.
        make = self.memory.ordinary if self.on_gpu else self.memory.shared
        tensor = make([(tuple(shape), tuple(strides), dtype)])[0]
        if self.poison:
            _poison(tensor)
        return tensor

    def check(self) -> None:
        """Raise the failure of an earlier call, if one has been recorded. Never waits."""
        try:
            self.native.check()
        except Error:
            self.recover(-1)
            raise

    def synchronize(self) -> None:
        """Wait for the current stream and this group's calls, then `check`."""
        self.native.wait(self._current_stream())
        self.check()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a tensor in the arena, or an ordinary one if the arena is full."""
        strides = torch.empty(shape, dtype=dtype, device="meta").stride()
        return self.memory.empty((tuple(shape), strides, dtype))

    def pool(self) -> AbstractContextManager[None]:
        """Return a context in which this thread's new CUDA tensors lie in the arena."""
        return self.memory.pool()

    def in_arena(self, tensor: Tensor) -> bool:
        """Whether peers can reach `tensor` in place."""
        return self.native.in_arena(tensor)

    def mask(self) -> Tensor:
        """Return the live int32 `[R]` mask; write to it in stream order.

        A rank whose entry is not zero is neither sent to nor awaited, and its experts drop out. A
        masked rank does not wait for the others either, so unmask it only while all ranks are idle.
        """
        return torch.from_dlpack(self.native.mask()).view(torch.int32)

    def state(self) -> Tensor:
        """Return the bytes of the epochs, signals, mask and mailbox.

        Zeroing them on all ranks, while all are idle, gives a fresh group.
        """
        return torch.from_dlpack(self.native.state())

    def close(self) -> None:
        """Wait for this rank's own calls and release its resources. Tensors stay valid."""
        self.native.close()
        self._in_flight.clear()
        self.memory.close()

    def _current_stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index) if self.on_gpu else 0

    def _allocate(
        self, made: dict[str, Tensor], use_arena: bool, names: list[str], specs: list[Spec], shared: int
    ) -> list[int]:
        """Put the outputs that the engine asks for in `made`. Peers write to the first `shared`."""
        if shared and use_arena:
            tensors = self.memory.shared(specs[:shared]) + self.memory.ordinary(specs[shared:])
        else:
            tensors = self.memory.ordinary(specs)
        made.update(zip(names, tensors, strict=True))
        if self.poison:
            for tensor in tensors:
                _poison(tensor)
        return list(map(Tensor.data_ptr, tensors))

    def _run(
        self,
        call: Callable[[dict[str, Tensor], int], Any],
        inputs: Sequence[Tensor | None],
        asynchronous: bool,
        after: Event | None,
        also_after: Event | None,
        split: bool = False,
    ) -> tuple[Any, dict[str, Tensor], Event | None]:
        """Make a native call on the right stream; return its result, its outputs and its event."""
        made: dict[str, Tensor] = {}
        calls = self.native.calls
        try:
            if asynchronous and split:
                raise InvalidArgument("asynchronous and split are both set; a call can be only one of them")
            if asynchronous and self.stream is not None:
                return self._run_aside(self.stream, call, made, inputs, after, also_after)
            if after is not None:
                after.wait()
            if also_after is not None:
                also_after.wait()
            return call(made, self._current_stream()), made, Event() if asynchronous else None
        except BaseException:
            self.recover(calls)
            raise

    def _run_aside(
        self,
        stream: torch.cuda.Stream,
        call: Callable[[dict[str, Tensor], int], Any],
        made: dict[str, Tensor],
        inputs: Sequence[Tensor | None],
        after: Event | None,
        also_after: Event | None,
    ) -> tuple[Any, dict[str, Tensor], Event]:
        current = torch.cuda.current_stream(self.device)
        (after or Event(current)).wait(stream)
        if also_after is not None:
            also_after.wait(stream)
        # Outputs are allocated on the side stream, which does not wait for what the current one freed.
        torch.cuda.set_stream(stream)
        try:
            result = call(made, stream.cuda_stream)
        finally:
            torch.cuda.set_stream(current)
            for tensor in inputs:
                if isinstance(tensor, Tensor) and tensor.is_cuda:
                    tensor.record_stream(stream)
        for tensor in made.values():
            tensor.record_stream(current)
        return result, made, Event(stream)

    def _receiver(self, ticket: int, operands: object) -> Callable[[], None]:
        """Return the second half of a split call. The operands live until it has run."""
        # The engine itself completes a call that is two calls old, so older operands can go.
        self._in_flight = {key: kept for key, kept in self._in_flight.items() if key > ticket - 2}
        self._in_flight[ticket] = operands
        stream = self._current_stream()

        def receive() -> None:
            try:
                self.native.receive(ticket, stream)
            except BaseException:
                self.recover(-1)
                raise
            finally:
                self._in_flight.pop(ticket, None)

        return receive


@functools.cache
def _packaged_ucx() -> str:
    """Return the library of the `net` extra, or "" if that is not installed."""
    package = importlib.util.find_spec("libucx")
    folders = package.submodule_search_locations if package else None
    return os.path.join(folders[0], "lib", "libucp.so.0") if folders else ""


def _dense_rows(x: Any) -> Any:
    """The engine takes any distance between rows, but the elements of a row must be adjacent."""
    return x.contiguous() if isinstance(x, Tensor) and x.dim() > 1 and x.stride(-1) != 1 else x


def _poison(tensor: Tensor) -> None:
    storage = tensor.untyped_storage()
    torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).fill_(0xFF)
