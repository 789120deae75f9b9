"""DeepEP's V1 API, `Buffer` and `Config`, on the engine."""

from __future__ import annotations

import functools
import math
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tokenferry import Dispatched, Event, Group, InvalidArgument, Plan, Routing
from tokenferry.unstable import (
    engine_of,
    is_set,
    low_latency_sms,
    mail_bytes_for,
    open_group,
    plan_table,
    resolve_ranks,
)

from .._common import ID_DTYPES, comm_stream, join_scales, overlap, rows_of, split_scales
from ..utils.event import EventHandle, EventOverlap
from ..utils.math import align
from . import _legacy_formats as formats
from ._legacy_checks import LOW_LATENCY_NAMES, NORMAL_NAMES, event_to_await, require_int
from ._legacy_config import Config
from ._legacy_handle import carried, carried_by_normal, low_latency_handle, normal_contents, normal_handle
from ._legacy_setup import MpiRanks, ResettingView, Runtime, agree_on_sizes, node_table, ranks_of_nodes

__all__ = ["Buffer", "Config"]

Tensor = torch.Tensor
Rows = Tensor | tuple[Tensor, ...]
Handle = tuple[Tensor, ...]
DispatchResult = tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]
CombineResult = tuple[Tensor, Tensor | None, EventOverlap]
LowLatencyHandle = tuple[Tensor, Tensor, int, int, int]
Hook = Callable[[], None]

_MIB = 1 << 20
_LEAST_STAGING = 32 * _MIB
# From this size on the engine's own default is used.
_AMPLE_STAGING = 192 * _MIB
_AMPLE_MAIL_BYTES = 512 * _MIB
_DEEP_EP_TOP_K = 11
_BF16, _UINT8 = (torch.bfloat16,), (torch.uint8,)
_INT32, _BOOL = (torch.int32,), (torch.bool,)

_mailbox_bytes_for = functools.lru_cache(maxsize=64)(Group.mailbox_bytes_for)
_mail_bytes_for = functools.lru_cache(maxsize=64)(mail_bytes_for)


class Buffer:
    """One rank of DeepEP's V1 buffer. All ranks construct it together.

    It lies on the current CUDA device, or on the CPU if there is none; `TOKENFERRY_DEVICE` overrides that.
    Only `low_latency_combine` multiplies by the top-k weights; `combine` leaves that to the caller.

    T is this rank's tokens, M their maximum, N the tokens it receives, K top-k, E experts, L local experts,
    R ranks and H hidden.

    Normal mode gives one row per (token, rank). Its calls take three stream arguments:

    - `previous_event`: An `EventOverlap` to wait for. An asynchronous call waits for it instead of
      the current stream.
    - `async_finish`: Run on the communication stream and return an event to wait for. Otherwise the
      call runs on the current stream and the returned event is empty.
    - `allocate_on_comm_stream`: Needs both of the above and has no further effect: the outputs of an
      asynchronous call are always safe to use on either stream.

    Low-latency mode gives one row per (token, expert) at a fixed stride. No call waits on the host, and all
    can be captured in a CUDA graph. Dispatch and combine take at most one of two flags:

    - `async_finish`: Run on the communication stream and return an event to wait for, which keeps
      the call's tensors until then.
    - `return_recv_hook`: Only send, on the current stream, and return a hook that receives on the same
      stream. No SM is held in between, and the results are valid only after the hook. Two calls may be
      in flight.

    Args:
        group: A `torch.distributed` group of any backend, or a `tokenferry.ThreadRank`.
        num_nvl_bytes: Sizes the staging area, within 32 to 192 MiB. Any size carries any call.
        num_rdma_bytes: With `low_latency_mode`, the memory for hooks, `enable_shrink` and other nodes;
            see `get_low_latency_rdma_size_hint`. Otherwise it counts like `num_nvl_bytes`.
        low_latency_mode: Allows the low-latency calls. The normal ones always work.
        num_qps_per_rank, allow_nvlink_for_low_latency_mode, allow_nvlink_for_normal_mode: No effect.
        allow_mnnvl, use_fabric: A node spans machines wherever the driver reports an NVLink fabric. True in
            either tries that without such a report, and `use_fabric=False` alone turns it off.
        explicitly_destroy: Allows `destroy`. Dropping the buffer releases it either way.
        enable_shrink: Allows the mask calls, and masks a peer that a low-latency call waits for in vain.
        comm: An mpi4py communicator, used if `group` is None.

    Attributes:
        tokenferry: The `tokenferry.Group` underneath, for `pool`, `empty`, `timeout` and `check`.
    """

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool | None = None,
        allow_nvlink_for_normal_mode: bool = True,
    ) -> None:
        if group is None and comm is None:
            raise ValueError("[Buffer] group and comm are both None; pass one of them")
        ranks = MpiRanks(comm) if group is None else resolve_ranks(group)
        nvl_bytes, rdma_bytes = agree_on_sizes(ranks, num_nvl_bytes, num_rdma_bytes)
        self._mailbox_bytes = rdma_bytes if low_latency_mode else 0
        staging_bytes = max(_LEAST_STAGING, (nvl_bytes + rdma_bytes - self._mailbox_bytes) // _MIB * _MIB)
        # The empty call of `clean_low_latency_buffer` must fit, whatever size was asked for.
        mailbox_bytes = max(rdma_bytes, Group.mailbox_bytes_for(1, 1, 16, ranks.size() - 1))
        # Small sizes are raised, so that those from `Group.mailbox_bytes_for` do across nodes too.
        self._mail_bytes = max(mailbox_bytes, min(4 * mailbox_bytes, 16 * _MIB))
        if not low_latency_mode:
            self._mail_bytes = min(staging_bytes, _AMPLE_MAIL_BYTES)
        self.tokenferry = open_group(
            ranks,
            staging_bytes=staging_bytes if staging_bytes < _AMPLE_STAGING else None,
            mailbox_bytes=mailbox_bytes if low_latency_mode else None,
            tuning={"mail_bytes": self._mail_bytes},
            mask_on_timeout=bool(enable_shrink),
            fabric=True if allow_mnnvl else use_fabric,
        )
        self._engine = engine = engine_of(self.tokenferry)
        # Stands for this buffer in its handles, which must not keep its memory alive.
        self._identity = object()
        self._nodes = nodes = ranks_of_nodes(engine.node_sizes)
        width = len(nodes[0])
        even = nodes == [
            range(first, min(first + width, engine.size)) for first in range(0, engine.size, width)
        ]
        # The kernel counts for several even nodes. Uneven ones have a table `[nodes, most ranks of a node]`,
        # in which a smaller node repeats its last rank.
        self._ranks_per_node = width if even and len(nodes) > 1 else None
        self._node_table = None if even else node_table(nodes, engine.device)
        self._hold = is_set("EP_AVOID_RECORD_STREAM")
        self._all_sms = low_latency_sms(engine)
        self._low_latency_calls = 0
        self._zero_copy_call: int | None = None  # The one for which a combine buffer was last handed out.
        # Two slots that alternate with the calls. Outgrown buffers stay, as graphs may have captured them.
        self._combine_buffers: tuple[list[Tensor], list[Tensor]] = ([], [])
        self._scratch: dict[bool, Tensor] = {}  # By `use_rdma_buffer`.

        self.group = comm if group is None else group
        self.rank = engine.rank
        self.group_size = engine.size
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        self.nvshmem_qp_depth = int(os.environ.get("NVSHMEM_QP_DEPTH", "1024"))
        self.runtime: Runtime | None = Runtime(engine.rank, nodes, engine.device)

    def destroy(self) -> None:
        """Release the buffer, without waiting for peers. Tensors that it returned stay valid."""
        if not self.explicitly_destroy:
            raise AssertionError("[destroy] the buffer was built with explicitly_destroy=False")
        if self.runtime is None:
            raise InvalidArgument("[destroy] the buffer is already destroyed")
        self.runtime = None
        self._scratch.clear()
        self._zero_copy_call = None
        self._combine_buffers = ([], [])
        self._engine.close()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Return True: callers use this to ask for FP8, which every backend has."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Set `Buffer.num_sms`, the even SM budget of normal-mode calls without a `config`."""
        if new_num_sms < 0 or new_num_sms % 2:
            raise AssertionError(f"[set_num_sms] new_num_sms is {new_num_sms}; expected an even number >= 0")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        """Record an event on the current stream, for use as a `previous_event`."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        """Return the default `Config`, with `Buffer.num_sms`, for any number of ranks."""
        if num_ranks < 1:
            raise AssertionError(f"num_ranks is {num_ranks}; expected at least 1")
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        """Return the same as `get_dispatch_config`."""
        return Buffer.get_dispatch_config(num_ranks)

    def get_comm_stream(self) -> torch.cuda.Stream:
        """Return the high-priority stream of this buffer's asynchronous calls."""
        return comm_stream(self._engine)

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Return a view of raw memory from `offset` bytes on: flat, or trimmed to the shape `size`.

        It is `num_nvl_bytes` of scratch memory, or with `use_rdma_buffer` another `num_rdma_bytes`. Each is
        allocated on first use, and no call touches it.

        With `enable_shrink`, `zero_()` on the whole RDMA view also resets the group. All ranks do that
        together, while they are idle. So it does on a buffer without `num_nvl_bytes`, if no call has been
        made since the view was taken.
        """
        call = "get_local_buffer_tensor"
        raw = self._scratch_bytes(bool(use_rdma_buffer))
        start, width = require_int(call, "offset", offset, 0), dtype.itemsize
        if start % width:
            raise InvalidArgument(f"[{call}] offset is {start}; expected a multiple of {width} for {dtype}")
        elements = max(0, raw.numel() - start) // width if size is None else math.prod(size)
        end = start + elements * width
        if end > raw.numel():
            raise InvalidArgument(f"[{call}] offset and size reach byte {end}; the buffer has {raw.numel()}")
        flat = raw[start:end].view(dtype)
        view = flat if size is None else flat.view(size)
        # A workspace may be zeroed on one rank, while peers are inside a call. Such a view is kept across
        # calls, or belongs to a buffer that serves prefill too.
        resets = use_rdma_buffer and (self.enable_shrink or not self.num_nvl_bytes)
        if resets and start == 0 and raw.numel() - end < width:
            view = view.as_subclass(ResettingView)
            view.engine = weakref.ref(self._engine)
            view.only_after_calls = None if self.enable_shrink else self._engine.native.calls
        return view

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Count where the tokens of `topk_idx` (`[T, K]`, -1 for no choice) go. Not collective.

        Returns:
            `num_tokens_per_rank` (int32 `[R]`), `num_tokens_per_rdma_rank` (int32, one entry per node;
            within one node, one per 8 ranks, or None for R <= 8), `num_tokens_per_expert` (int32 `[E]`),
            `is_token_in_rank` (bool `[T, R]`) and an event.
        """
        after = event_to_await("get_dispatch_layout", previous_event, async_finish, allocate_on_comm_stream)
        event = None
        if async_finish:
            count = functools.partial(self._count, topk_idx, num_experts)
            counts, event = self._engine.on_side_stream(count, (topk_idx,), after, self._hold)
        else:
            if after is not None:
                after.wait()
            counts = self._count(topk_idx, num_experts)
        per_rank, per_expert, in_rank, *per_node = counts
        return per_rank, per_node[0] if per_node else None, per_expert, in_rank, overlap(event)

    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> DispatchResult:
        """Send each token once to every rank that holds one of its experts.

        Received rows ascend by (source rank, source token).

        Args:
            x: `[T, H]` of any dtype, or a pair of that and scales `[T, S]`. Copied bit for bit. A third
                item, such as NVFP4's scales per token, follows in a call of its own.
            handle: From an earlier dispatch: send along the same routes, without a host wait. Only the
                rows and the event are returned.
            num_tokens_per_rank, num_tokens_per_rdma_rank, is_token_in_rank, num_tokens_per_expert: From
                `get_dispatch_layout`. A token goes only where `is_token_in_rank` is set. With `topk_idx`, an
                entry that is set without an id on that rank fails the call. So do wrong counts, except
                that they may still include the tokens that were cleared. Without `topk_idx`,
                `num_tokens_per_expert` gives the returned counts.
            topk_idx: `[T, K]` expert ids, -1 for no choice.
            topk_weights: float32 `[T, K]`, given together with `topk_idx`. Delivered, not multiplied in.
            expert_alignment: Rounds the returned counts up. It adds no rows.
            num_worst_tokens: If positive, outputs have this many rows, the host never waits and the
                call can be captured in a CUDA graph. Unused rows have ids -1; too few fail the call.
            config: Gives the SM budget. Default: `Buffer.num_sms`.

        Returns:
            The rows `[N, H]` (a pair if `x` was one); local expert ids `[N, K]`, -1 in other columns;
            weights `[N, K]`, 0 in those columns; a list of each local expert's choices (empty with
            `num_worst_tokens`); the handle; an event.
        """
        if isinstance(x, (tuple, list)) and len(x) == 3:
            layout = num_tokens_per_rank, num_tokens_per_rdma_rank, is_token_in_rank, num_tokens_per_expert
            choices = topk_idx, topk_weights, expert_alignment, num_worst_tokens
            streams = config, previous_event, async_finish, allocate_on_comm_stream
            pair, *rest, made, event = self.dispatch(x[:2], handle, *layout, *choices, *streams)
            third, *_, last = self.dispatch(x[2], handle or made, *layout, None, None, 1, 0, *streams)
            last.extra_tensors = event
            return (*pair, third), *rest, made, last  # type: ignore[arg-type, return-value]
        call, engine, asynchronous = "dispatch", self._engine, bool(async_finish)
        with engine.collective():
            after = event_to_await(call, previous_event, async_finish, allocate_on_comm_stream)
            sms = self._sms(call, config)
            rows, scales = split_scales(x)
            if handle is not None:
                if topk_idx is not None or topk_weights is not None:
                    raise AssertionError("[dispatch] with a handle, topk_idx and topk_weights must be None")
                plan, after = self._plan_of(call, handle, after)
                got = engine.dispatch(
                    rows,
                    plan,
                    scales=scales,
                    ids=False,
                    sms=sms,
                    asynchronous=asynchronous,
                    after=after,
                    hold=self._hold,
                    names=NORMAL_NAMES,
                )
                return join_scales(got.x, got.scales), None, None, None, None, overlap(got.event)

            if num_tokens_per_rank is None or is_token_in_rank is None or num_tokens_per_expert is None:
                raise AssertionError(
                    "[dispatch] without a handle, num_tokens_per_rank, is_token_in_rank and "
                    "num_tokens_per_expert are required; get_dispatch_layout returns them"
                )
            # The engine would take more than DeepEP does.
            check, tokens = engine.check_tensor, rows_of(rows)
            check(call, "num_tokens_per_expert", num_tokens_per_expert, _INT32, (None,))
            alignment = require_int(call, "expert_alignment", expert_alignment, 1)
            capacity = num_worst_tokens or None
            counts, by_ids = None, topk_idx is not None
            if topk_idx is None and topk_weights is None:
                check(call, "is_token_in_rank", is_token_in_rank, _BOOL, (tokens, self.group_size))
                routing = Routing(is_token_in_rank, capacity=capacity, drop_overflow=False)
                if capacity is None:
                    counts = self._sum_expert_counts(num_tokens_per_expert, sms, asynchronous, after)
            elif topk_idx is None or topk_weights is None:
                raise InvalidArgument("[dispatch] only one of topk_idx and topk_weights is given; pass both")
            else:
                check(call, "topk_idx", topk_idx, ID_DTYPES, (tokens, None))
                routing = Routing(
                    topk_idx, num_tokens_per_expert.shape[0], capacity=capacity, drop_overflow=False
                )
            options = {
                "scales": scales,
                "weights": topk_weights,
                "ids": by_ids,
                "num_tokens_per_rank": num_tokens_per_rank,
                "num_tokens_per_expert": num_tokens_per_expert if by_ids else None,
                "is_token_in_rank": is_token_in_rank if by_ids else None,
                "origins": len(self._nodes) == 1,
                "sms": sms,
                "asynchronous": asynchronous,
                "after": after,
                "hold": self._hold,
                "names": NORMAL_NAMES,
            }
            got = engine.dispatch(rows, routing, options)
        if counts is None:
            counts = got.plan.tokens_per_expert or []
        if alignment > 1:
            counts = [align(count, alignment) for count in counts]
        handle = normal_handle(got, self._identity, is_token_in_rank, len(self._nodes), (sms or 0) // 2)
        return join_scales(got.x, got.scales), got.ids, got.weights, counts, handle, overlap(got.event)

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> CombineResult:
        """Sum each token's rows on the rank that it came from. **Nothing is multiplied by weights.**

        Weight and sum the outputs of the local experts first; only `low_latency_combine` does that for
        you. The sum runs in FP32 over the biases and then the ranks in ascending order, and is rounded once.
        Across nodes, each node's ranks are first summed and rounded.

        Args:
            x: BF16, FP16 or FP32 `[N, H]`, with the rows of the dispatch. Peers read it in place, which
                is faster, if it was allocated under `buffer.tokenferry.pool()` or by
                `buffer.tokenferry.empty`.
            handle: From `dispatch`, on this buffer or on an earlier one of the same ranks.
            topk_weights: float32 `[N, K]`: a second payload, such as router gradients, that is summed
                over ranks like `x`.
            bias: `[T, H]` with the dtype of `x`, or a pair of them.
            config: Gives the SM budget. Default: `Buffer.num_sms`.

        Returns:
            The sums `[T, H]`, the sums of `topk_weights` (`[T, K]` or None), and an event.
        """
        call, engine = "combine", self._engine
        with engine.collective():
            after = event_to_await(call, previous_event, async_finish, allocate_on_comm_stream)
            sms = self._sms(call, config)
            if isinstance(bias, (tuple, list)) and len(bias) != 2:
                raise AssertionError(f"[combine] bias has {len(bias)} items; expected a tensor or a pair")
            plan, after = self._plan_of(call, handle, after)
            got = engine.combine(
                x,
                plan,
                bias=bias,
                values=topk_weights,
                sum_values=topk_weights is not None,
                sms=sms,
                asynchronous=bool(async_finish),
                after=after,
                hold=self._hold,
                names=NORMAL_NAMES,
            )
        return got.x, got.values, overlap(got.event)

    def internode_dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> DispatchResult:
        """`dispatch` with a required `config` and without `num_worst_tokens`."""
        self._require_config("internode_dispatch", config)
        layout = (num_tokens_per_rank, num_tokens_per_rdma_rank, is_token_in_rank, num_tokens_per_expert)
        streams = (previous_event, async_finish, allocate_on_comm_stream)
        return self.dispatch(
            x, handle, *layout, topk_idx, topk_weights, expert_alignment, 0, config, *streams
        )

    def internode_combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> CombineResult:
        """`combine` with a required `config`."""
        self._require_config("internode_combine", config)
        streams = (previous_event, async_finish, allocate_on_comm_stream)
        return self.combine(x, handle, topk_weights, bias, config, *streams)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Return the `num_rdma_bytes` that hooks and `enable_shrink` need, wherever the ranks run.

        It provides for DeepEP's top-k of up to 11; within one node, also for half the experts, up to 32.
        Across nodes it is all the memory that the calls take, with one message to each peer.
        """
        call = "get_low_latency_rdma_size_hint"
        tokens = require_int(call, "num_max_dispatch_tokens_per_rank", num_max_dispatch_tokens_per_rank, 1)
        row_bytes = 2 * require_int(call, "hidden", hidden, 1)
        experts = require_int(call, "num_experts", num_experts, 1)
        ranks = require_int(call, "num_ranks", num_ranks, 1)
        top_k = min(experts, _DEEP_EP_TOP_K)
        one_node = Group.mailbox_bytes_for(tokens, max(top_k, min(experts // 2, 32)), row_bytes)
        any_nodes = mail_bytes_for(tokens, top_k, row_bytes, ranks, -(-experts // ranks))
        return align(max(one_node, any_nodes), 128)

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        use_mxfp8: bool = False,
        use_ue8m0_for_sf: bool = False,
        topk_weights: Tensor | None = None,
    ) -> tuple[Any, ...]:
        """Send each token to each of its experts. An expert's rows ascend by (source rank, source token).

        Args:
            x: BF16 `[T, H]`.
            topk_idx: `[T, K]` expert ids, -1 for no choice. A token's repeated ids share one row.
            num_max_dispatch_tokens_per_rank: M, the same on all ranks.
            num_experts: Experts on all ranks together.
            cumulative_local_expert_recv_stats: int32 `[L]`; the counts are added to it.
            dispatch_wait_recv_cost_stats: int64 `[R]`; the time waited for each peer is added, in GPU
                cycles or CPU nanoseconds.
            use_fp8: Cast to E4M3 on the way, with one float32 scale per 128 channels.
            round_scale: With `use_fp8`, round the scales up to powers of two.
            use_ue8m0: With `round_scale`, pack the exponents of four scales into each int32.
            use_nvfp4: With `use_fp8=False`: return uint8 `(R * M, H / 2, L)` and swizzled E4M3 scales
                `(32, 4, m, 4, k, L)`, for m tiles of 128 rows and k of 4 scales.
            x_global_scale: float32, for `use_nvfp4`; its first element is read, on the device.
            use_mxfp8: With `use_fp8=False`: return E4M3 `[L, R * M, H]` and swizzled uint8 scales.
            use_ue8m0_for_sf: Refused with either of those, and without effect otherwise.
            topk_weights: float32 `[T, K]`. Each row's weight and its int32 source rank, both `[L, R * M]`,
                are then returned after the counts.

        Returns:
            The rows `[L, R * M, H]`, with `use_fp8` paired with column-major scales `[L, R * M, S]`;
            int32 `[L]` counts of each expert's valid rows; the handle; an event; the hook or None.
        """
        with self._engine.collective():
            if use_nvfp4 or use_mxfp8:
                options = formats.microscaled_options(
                    use_mxfp8,
                    x_global_scale,
                    use_fp8=use_fp8,
                    use_nvfp4=use_nvfp4,
                    round_scale=round_scale,
                    use_ue8m0=use_ue8m0,
                    use_ue8m0_for_sf=use_ue8m0_for_sf,
                )
            elif use_fp8:
                options = {"cast": formats.fp8_cast(round_scale, use_ue8m0), "column_major_scales": True}
            else:
                options = {}
            options["weights"] = topk_weights
            options["add_counts"] = cumulative_local_expert_recv_stats
            options["wait_cycles"] = dispatch_wait_recv_cost_stats
            shape = num_max_dispatch_tokens_per_rank, num_experts
            got, handle = self._send(
                "low_latency_dispatch", x, topk_idx, *shape, async_finish, return_recv_hook, options
            )
        rows = join_scales(got.x, got.scales)
        if use_nvfp4 or use_mxfp8:
            rows = got.x.permute(1, 2, 0) if use_nvfp4 else got.x, formats.swizzled_view(got.scales)
        per_row: tuple[Any, ...] = ()
        if topk_weights is not None:
            got, source_ranks = formats.with_source_ranks(self._engine, got)
            per_row = got.weights, source_ranks
        event = overlap(got.event, (x, topk_idx, got.x, got.scales, handle) if async_finish else None)
        hook = (got.receive or _already_received) if return_recv_hook else None
        return rows, got.plan.expert_counts, *per_row, handle, event, hook

    def low_latency_dispatch_fp4(
        self,
        x: Tensor,
        scales: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        per_token_scale: Tensor | None = None,
        swizzle_scales: bool | None = None,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, ...]:
        """`low_latency_dispatch` of the caller's NVFP4: uint8 `x` `[T, H / 2]` and `scales` `[T, H / 16]`.

        Args:
            per_token_scale: float32 `[T]`, which arrives as `[L, R * M]`.
            swizzle_scales: Return the scales in the view of `use_nvfp4`, instead of by row.

        Returns:
            The rows `[L, R * M, H / 2]`; the scales; the counts; the handle; an event; the hook or None. That
            is TensorRT-LLM's form. With either keyword above it is SGLang's, in which one tuple takes the
            place of the first two: the rows, the scales and, if given, the scales per token.
        """
        call, engine = "low_latency_dispatch_fp4", self._engine
        with engine.collective():
            engine.check_tensor(call, "x", x, _UINT8, (None, None))
            engine.check_tensor(call, "scales", scales, _UINT8, (len(x), -(-x.shape[1] // 8)))
            options = {"scales": scales, "swizzled_scales": swizzle_scales}
            if per_token_scale is not None:
                engine.check_tensor(call, "per_token_scale", per_token_scale, (torch.float32,), (len(x),))
                engine.check_tensor(call, "topk_idx", topk_idx, ID_DTYPES, (len(x), None))
                options["weights"] = per_token_scale[:, None].expand(topk_idx.shape)
            shape = num_max_dispatch_tokens_per_rank, num_experts
            got, handle = self._send(call, x, topk_idx, *shape, async_finish, return_recv_hook, options)
        rows: tuple[Any, ...] = got.x, formats.swizzled_view(got.scales) if swizzle_scales else got.scales
        if per_token_scale is not None:
            rows = ((*rows, got.weights),)
        elif swizzle_scales is not None:
            rows = (rows,)
        event = overlap(got.event, (x, scales, topk_idx, rows, handle) if async_finish else None)
        hook = (got.receive or _already_received) if return_recv_hook else None
        return *rows, got.plan.expert_counts, handle, event, hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Return `sum(weight * row)` for each token. **This call multiplies by the weights.**

        Pass unweighted expert outputs; every other combine leaves the weights to the caller. The sum runs
        in FP32, one fused multiply-add per top-k column in ascending order, and is rounded once.

        Args:
            x: BF16 `[L, R * M, H]`, with the rows of the dispatch.
            topk_idx: The dispatch's ids. Columns that are -1 here are left out, whatever their weight.
            topk_weights: This rank's float32 `[T, K]`.
            handle: From `low_latency_dispatch` on this buffer.
            use_logfmt: No effect: rows always travel as exact BF16. Not with `zero_copy`.
            zero_copy: Take the rows from `get_next_low_latency_combine_buffer`; `x` gives only the shape.
            out: BF16 `[T, H]`, which is filled and returned.
            combine_wait_recv_cost_stats: Like `dispatch_wait_recv_cost_stats`.
            overlap: `x` is still being written, and a row is read once its counter is ready. With a hook,
                within a node, it leaves then. Without `overlap`, the arguments below have no effect.
            comp_signal, block_m, threshold, num_sms: int32 counters, one for each `block_m` rows of an
                expert, which are ready at `threshold`. The send takes `num_sms` SMs.
            src_signals, src_signal_expect_value: Or one counter per expert, and its value. The send takes 32.
            packed_recv_count: No effect: the handle has the counts.

        Returns:
            The sums, BF16 `[T, H]`; an event; the hook or None.
        """
        call = "low_latency_combine"
        with self._engine.collective():
            if zero_copy and use_logfmt:
                raise InvalidArgument(f"[{call}] use_logfmt and zero_copy are both set; choose one")
            options: dict[str, Any] = {"out": out, "wait_cycles": combine_wait_recv_cost_stats}
            if overlap:
                options |= formats.signal_options(
                    packed_recv_count,
                    comp_signal,
                    block_m,
                    threshold,
                    num_sms,
                    src_signals,
                    src_signal_expect_value,
                )
            return self._send_back(
                call, x, topk_idx, topk_weights, handle, zero_copy, async_finish, return_recv_hook, options
            )

    def low_latency_combine_low_precision(
        self,
        precision: str | int,
        x: Tensor,
        global_scales: Tensor | None,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        *,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """`low_latency_combine` with each unweighted row cast on its way.

        Args:
            precision: "fp8" or 0, "nvfp4" or 1.
            global_scales: For NVFP4, float32 `[L, R * M, 1]`. Default: 2688 / each row's largest magnitude.
        """
        call = "low_latency_combine_low_precision"
        with self._engine.collective():
            options = {"out": out, **formats.precision_options(call, precision, global_scales)}
            return self._send_back(
                call, x, topk_idx, topk_weights, handle, False, async_finish, return_recv_hook, options
            )

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """Return BF16 `[L, R * M, H]` for the expert outputs, which peers read in place.

        It serves a combine with `zero_copy=True` that is the very next low-latency call.
        """
        shape = self._plan_and_shape("get_next_low_latency_combine_buffer", handle)[1]
        buffers = self._combine_buffers[self._low_latency_calls % 2]
        if not buffers or buffers[-1].numel() < math.prod(shape):
            # The buffer lasts, so it must stay writable outside the inference mode that it is made in.
            with torch.inference_mode(False):
                buffers.append(self._engine.empty((math.prod(shape),), torch.bfloat16))
        self._zero_copy_call = self._low_latency_calls
        return self._filled_combine_buffer(shape)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """A barrier on the current stream. The modes can be mixed without it; the sizes have no effect.

        With `enable_shrink`, it masks a peer that stays silent until the timeout.
        """
        engine = self._engine
        with engine.collective():
            self._check_mode("clean_low_latency_buffer", False, False)
            if not self.enable_shrink:
                engine.barrier()
                return
            # Only mailbox calls mask a silent peer, so an empty one serves as the barrier.
            ranks, device = self.group_size, engine.device
            nobody = torch.empty(0, 1, dtype=torch.int64, device=device)
            engine.dispatch(
                torch.empty(0, 8, dtype=torch.bfloat16, device=device),
                Routing(nobody, ranks, layout="by_expert", expert_stride=ranks, max_tokens=1),
                mailbox=True,
            )

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Mask or unmask a rank, on this rank only and in the order of the current stream.

        A masked rank is neither sent to nor awaited. Its experts drop out of combine, and the other
        weights are not renormalised. All that go on mask the same ranks between the same two calls. Their
        next call makes a masked rank's own raise `Masked`, unless it has masked itself or them. Unmask a rank
        only while all ranks are idle.
        """
        call = "low_latency_update_mask_buffer"
        self._require_shrink(call)
        rank = require_int(call, "rank_to_mask", rank_to_mask, 0)
        if rank >= self.group_size:
            raise InvalidArgument(f"[{call}] rank_to_mask is {rank}; expected less than {self.group_size}")
        self._engine.set_mask(rank, bool(mask))

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fill int32 `[R]` `mask_status` on the current stream: 1 for a masked rank, else 0."""
        call = "low_latency_query_mask_buffer"
        self._require_shrink(call)
        self._engine.check_tensor(call, "mask_status", mask_status, (torch.int32,), (self.group_size,))
        torch.ne(self._engine.mask(), 0, out=mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmask every rank of the group, on this rank only and in the order of the current stream."""
        self._require_shrink("low_latency_clean_mask_buffer")
        self._engine.unmask_members()

    def _scratch_bytes(self, rdma: bool) -> torch.Tensor:
        if rdma not in self._scratch:
            size = self.num_rdma_bytes if rdma else self.num_nvl_bytes
            with torch.inference_mode(False):
                self._scratch[rdma] = self._engine.empty((size,), torch.uint8)
        return self._scratch[rdma]

    def _require_config(self, call: str, config: Config | None) -> None:
        with self._engine.collective():
            if config is None:
                raise AssertionError(f"[{call}] config is None; expected a Config")

    def _sms(self, call: str, config: Config | None) -> int | None:
        if config is None:
            return self.num_sms or None
        if not isinstance(config, Config):
            raise InvalidArgument(f"[{call}] config is a {type(config).__name__}; expected a Config")
        return config._sms or None

    def _count(self, topk_idx: Tensor, num_experts: int) -> list[Tensor]:
        counts = self._engine.count_routing(
            topk_idx, num_experts, ranks_per_node=self._ranks_per_node, names=NORMAL_NAMES
        )
        if self._node_table is not None:
            counts.append(counts[2][:, self._node_table].any(2).sum(0, dtype=torch.int32))
        return counts

    @functools.cached_property
    def _to_every_rank(self) -> Routing:
        # A blocking copy, so that the map is ready for any stream.
        everyone = torch.ones(1, self.group_size, dtype=torch.bool, device="cpu")
        return Routing(everyone.to(self._engine.device))

    def _sum_expert_counts(
        self, per_expert: Tensor, sms: int | None, asynchronous: bool, after: Event | None
    ) -> list[int]:
        """Return the sum of all ranks' counts for the local experts. It precedes the rows' transfer."""
        engine = self._engine
        local = self.tokenferry.local_experts(per_expert.shape[0])
        got = engine.dispatch(
            per_expert[None], self._to_every_rank, ids=False, sms=sms, asynchronous=asynchronous, after=after
        )
        if asynchronous and engine.stream is not None:
            with torch.cuda.stream(engine.stream):
                table = got.x.cpu()
        else:
            table = got.x.cpu()
        engine.check()
        return table[:, local.start : local.stop].sum(0).tolist()

    def _plan_of(self, call: str, handle: Handle, after: Event | None) -> tuple[Plan, Event | None]:
        """Return the handle's plan, made anew unless it is this buffer's, and the event left to wait for."""
        plan, owner = carried_by_normal(call, handle) or (None, None)
        if plan is not None and owner is self._identity:
            return plan, after
        if after is not None:
            after.wait()
        if plan is None:
            return self._plan_from_contents(call, handle), None
        experts = plan_table(plan, "choice_experts").contiguous()
        routing = Routing(experts, plan.num_experts, capacity=plan.num_rows, drop_overflow=False)
        return self._engine.plan(routing), None

    def _plan_from_contents(self, call: str, handle: Handle) -> Plan:
        """For a handle whose tensors have been detached or offloaded, as saved-tensor hooks do."""
        engine = self._engine
        in_rank, totals, rows = normal_contents(call, handle, self.group_size, engine.check_tensor)
        plan = engine.plan(Routing(in_rank, capacity=rows, drop_overflow=False))
        if engine.on_gpu and torch.cuda.is_current_stream_capturing():
            return plan
        engine.synchronize()  # If the plan fails, the peers make no further call either.
        # Had the map been edited since, rows would be summed into other tokens.
        with engine.collective():
            if (found := plan.rank_offsets[1:].tolist()) != totals.tolist():
                raise InvalidArgument(
                    f"[{call}] handle is a copy whose is_token_in_rank gives the running totals {found}, but "
                    f"its dispatch had {totals.tolist()}; some rank's has been edited since"
                )
        return plan

    def _send(
        self,
        call: str,
        x: Tensor,
        topk_idx: Tensor,
        max_tokens: int,
        num_experts: int,
        async_finish: bool,
        return_recv_hook: bool,
        options: dict[str, Any],
    ) -> tuple[Dispatched, LowLatencyHandle]:
        engine, packed = self._engine, "scales" in options
        self._check_mode(call, async_finish, return_recv_hook)
        # The engine would take any rows, and a map.
        engine.check_tensor(call, "x", x, _UINT8 if packed else _BF16, (None, None))
        tokens, hidden = x.shape[0], x.shape[1] * (2 if packed else 1)
        engine.check_tensor(call, "topk_idx", topk_idx, ID_DTYPES, (tokens, None))
        most = require_int(call, "num_max_dispatch_tokens_per_rank", max_tokens, 1)
        mailbox = self._uses_mailbox(
            return_recv_hook,
            most,
            topk_idx.shape[1],
            hidden,
            require_int(call, "num_experts", num_experts, 1),
        )
        routing = Routing(
            topk_idx, num_experts, layout="by_expert", expert_stride=self.group_size * most, max_tokens=most
        )
        options.update(
            origins=True,
            hybrid=False,
            mailbox=mailbox,
            split=mailbox and return_recv_hook,
            sms=self._all_sms,
            asynchronous=async_finish,
            hold=True,
            names=LOW_LATENCY_NAMES[call],
        )
        got = engine.dispatch(x, routing, options)
        self._low_latency_calls += 1
        return got, low_latency_handle(got, self._identity, self.group_size, most, hidden)

    def _send_back(
        self,
        call: str,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        zero_copy: bool,
        async_finish: bool,
        return_recv_hook: bool,
        options: dict[str, Any],
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        engine = self._engine
        self._check_mode(call, async_finish, return_recv_hook)
        plan, shape = self._plan_and_shape(call, handle)
        # TensorRT-LLM dispatches FP8 rows as BF16 of half their width.
        if getattr(x, "shape", ())[2:] == (2 * shape[2],):
            shape = (*shape[:2], 2 * shape[2])
        # The engine would take other rows, and go without the other two.
        engine.check_tensor(call, "x", x, _BF16, shape)
        if topk_idx is None or topk_weights is None:
            missing = "topk_idx" if topk_idx is None else "topk_weights"
            raise InvalidArgument(f"[{call}] {missing} is a NoneType; expected a tensor")
        if zero_copy:
            x = self._filled_combine_buffer(shape)
        mailbox = self._uses_mailbox(return_recv_hook, handle[2], plan.top_k, shape[2], handle[4])
        got = engine.combine(
            x,
            plan,
            weights=topk_weights,
            order="column",
            partial_sums=False,
            active=topk_idx,
            active_are_ids=True,
            mailbox=mailbox,
            split=mailbox and return_recv_hook,
            sms=self._all_sms,
            asynchronous=async_finish,
            hold=True,
            names=LOW_LATENCY_NAMES[call],
            **options,
        )
        self._low_latency_calls += 1
        event = overlap(got.event, (x, topk_idx, topk_weights, handle, got.x) if async_finish else None)
        return got.x, event, (got.receive or _already_received) if return_recv_hook else None

    def _require_shrink(self, call: str) -> None:
        if not self.enable_shrink:
            raise InvalidArgument(f"[{call}] the buffer was built with enable_shrink=False")

    def _check_mode(self, call: str, async_finish: bool, return_recv_hook: bool) -> None:
        if not self.low_latency_mode:
            raise InvalidArgument(f"[{call}] the buffer was built with low_latency_mode=False")
        if async_finish and return_recv_hook:
            raise InvalidArgument(f"[{call}] async_finish and return_recv_hook are both set; choose one")

    def _uses_mailbox(self, hooked: bool, max_tokens: int, top_k: int, hidden: int, experts: int) -> bool:
        """Whether a call goes through the mailbox. It depends only on values that all ranks share."""
        needs_it = hooked or self.enable_shrink
        if len(self._nodes) > 1:
            ranks, room = self.group_size, self._mail_bytes
            needed = _mail_bytes_for(max_tokens, top_k, 2 * hidden, ranks, -(-experts // ranks))
        elif needs_it:
            needed, room = _mailbox_bytes_for(max_tokens, top_k, 2 * hidden), self._mailbox_bytes
        else:
            return False
        if needed > room and needs_it:
            warnings.warn(
                f"num_rdma_bytes is {self._mailbox_bytes}, but {max_tokens} tokens of hidden size {hidden} "
                f"with top-{top_k} need {needed}: the call waits for its peers at once, not in its hook, "
                "and a silent peer is an error instead of being masked",
                RuntimeWarning,
                stacklevel=4,
            )
        return needed <= room

    def _plan_and_shape(self, call: str, handle: LowLatencyHandle) -> tuple[Plan, tuple[int, int, int]]:
        """Return the handle's plan and the shape of the expert outputs."""
        plan, owner = carried(call, handle, (5,), 0)
        if owner is not self._identity:
            raise InvalidArgument(f"[{call}] handle comes from another buffer")
        return plan, (plan.num_local_experts, self.group_size * handle[2], handle[3])

    def _filled_combine_buffer(self, shape: tuple[int, int, int]) -> Tensor:
        buffers, elements = self._combine_buffers[self._low_latency_calls % 2], math.prod(shape)
        if self._zero_copy_call != self._low_latency_calls or buffers[-1].numel() < elements:
            raise InvalidArgument(
                "[low_latency_combine] zero_copy is set, but get_next_low_latency_combine_buffer was not "
                "called for this combine"
            )
        return buffers[-1][:elements].view(shape)


def _already_received() -> None:
    """The hook of a call that did not fit the mailbox, and so was made in one piece."""
