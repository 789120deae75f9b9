"""Inputs for tests of `deep_ep.Buffer`, and checks of both its modes against the reference."""

import contextlib
import functools
import warnings

import torch

import reference
from deep_ep import Buffer
from reference import assert_same_bits

CAST_FLAGS = {
    None: dict(use_fp8=False),
    "fp8": dict(),
    "fp8_pow2": dict(round_scale=True),
    "fp8_ue8m0": dict(round_scale=True, use_ue8m0=True),
}


def seeded(*keys):
    return torch.Generator().manual_seed(hash(keys) % 2**31)


class Batch:
    """Every rank's inputs, drawn from a seed; `x`, `ids` and `weights` are this rank's, on its device.

    `tokens` is one count for all ranks or a count each. `edit` maps the random ids to the wanted ones.
    """

    def __init__(self, group, device, tokens=16, hidden=64, experts=8, top_k=2, seed=0, edit=None):
        self.rank, self.ranks, self.device = group.rank(), group.size(), device
        self.hidden, self.experts, self.top_k, self.seed = hidden, experts, top_k, seed
        self.local_experts = reference.expert_ranges(experts, self.ranks)[self.rank]
        self.all_x, self.all_ids, self.all_weights = [], [], []
        for rank, count in enumerate([tokens] * self.ranks if isinstance(tokens, int) else tokens):
            random = seeded(seed, rank)
            ids = torch.rand(count, experts, generator=random).argsort(1)[:, :top_k].contiguous()
            ids[torch.rand(count, top_k, generator=random) < 0.15] = -1
            self.all_ids.append(edit(ids) if edit else ids)
            self.all_x.append(torch.randn(count, hidden, generator=random).bfloat16())
            self.all_weights.append(torch.rand(count, top_k, generator=random) + 0.1)
        self.x, self.ids, self.weights = map(self.own, (self.all_x, self.all_ids, self.all_weights))

    def own(self, per_rank):
        return per_rank[self.rank].to(self.device, copy=True)

    def random_rows(self, counts, width, salt, dtype=torch.bfloat16):
        """Return `counts[rank]` random rows for each rank."""
        return [
            torch.randn(count, width, generator=seeded(self.seed, rank, salt)).to(dtype)
            for rank, count in enumerate(counts)
        ]


def layout_arguments(buffer, batch, **streams):
    """Return the layout keywords of `dispatch`, and the event."""
    *layout, event = buffer.get_dispatch_layout(batch.ids, batch.experts, **streams)
    names = ("num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert", "is_token_in_rank")
    return dict(zip(names, layout, strict=True)), event


def dispatch_arguments(buffer, batch):
    layout = layout_arguments(buffer, batch)[0]
    return dict(x=batch.x, topk_idx=batch.ids, topk_weights=batch.weights, **layout)


class Normal:
    """What the normal mode must do with a batch. `outputs` stands for this rank's expert outputs."""

    def __init__(self, batch, worst_tokens=None):
        self.batch, self.worst_tokens = batch, worst_tokens
        self.placement = reference.Placement(batch.all_ids, batch.experts, capacity=worst_tokens)
        self.receiver = self.placement.receivers[batch.rank]
        self.row_counts = [receiver.num_rows for receiver in self.placement.receivers]
        self.all_outputs = batch.random_rows(self.row_counts, batch.hidden, 1)
        self.outputs = batch.own(self.all_outputs)
        self.real = len(self.receiver.real_rows)

    def check_rows(self, received, payloads, name="recv_x"):
        assert len(received) == self.receiver.num_rows
        assert received.is_contiguous()
        assert_same_bits(received[: self.real], self.receiver.gather(payloads), name)

    def check_choices(self, ids, weights):
        own = self.batch.local_experts
        sent = self.receiver.gather(self.batch.all_ids)
        is_local = (sent >= own.start) & (sent < own.stop)
        unused = torch.full((self.receiver.num_rows - self.real, self.batch.top_k), -1)
        assert_same_bits(ids, torch.cat([torch.where(is_local, sent - own.start, -1), unused]), "ids")
        wanted = torch.where(is_local, self.receiver.gather(self.batch.all_weights), 0.0)
        assert len(weights) == self.receiver.num_rows
        assert_same_bits(weights[: self.real], wanted, "weights")

    def check_counts(self, counts, alignment=1):
        wanted = [-(-count // alignment) * alignment for count in self.receiver.expert_counts]
        assert counts == ([] if self.worst_tokens else wanted)
        assert all(type(count) is int for count in counts)

    def check_dispatch(self, result):
        self.check_rows(result[0], self.batch.all_x)
        self.check_choices(result[1], result[2])
        self.check_counts(result[3])

    def check_sums(self, sums, rows=None, biases=()):
        rows = self.all_outputs if rows is None else rows
        assert_same_bits(
            sums, reference.combine(self.placement, self.batch.rank, rows, biases=biases), "sums"
        )


def payloads_of(batch, kind):
    """Return every rank's rows and scales, and this rank's `x`. Packed scales are column-major."""
    if kind is None:
        return batch.all_x, None, batch.x
    rows, scales = zip(*(reference.cast_to_fp8(x, kind) for x in batch.all_x), strict=True)
    own_scales = batch.own(scales)
    return rows, scales, (batch.own(rows), own_scales.T.contiguous().T if kind == "fp8_ue8m0" else own_scales)


def check_payload(expected, received, rows, scales):
    if scales is not None:
        assert type(received) is tuple
        received, received_scales = received
        expected.check_rows(received_scales, scales, "scales")
    expected.check_rows(received, rows)


def normal_round_trip(buffer, batch):
    """Dispatch and combine, check both, and return the expectations and the handle."""
    expected = Normal(batch)
    result = buffer.dispatch(**dispatch_arguments(buffer, batch))
    expected.check_dispatch(result)
    expected.check_sums(buffer.combine(expected.outputs, result[4])[0])
    return expected, result[4]


def meet(buffer):
    """Wait on the host until every rank is idle."""
    buffer.tokenferry.synchronize()
    buffer.group.barrier().wait()


def low_latency_buffer(group, max_tokens=16, hidden=64, experts=8, **options):
    rdma_bytes = Buffer.get_low_latency_rdma_size_hint(max_tokens, hidden, group.size(), experts)
    return Buffer(group, num_rdma_bytes=rdma_bytes, low_latency_mode=True, **options)


class LowLatency:
    """What the low-latency mode must do with a batch. Rows of `outputs` that no token has are NaN."""

    def __init__(self, batch, max_tokens=16, cast=None, masked=()):
        self.batch, self.max_tokens, self.cast = batch, max_tokens, cast
        self.stride = batch.ranks * max_tokens
        self.placement = reference.Placement(
            batch.all_ids, batch.experts, "by_expert", expert_stride=self.stride, masked=masked
        )
        self.receiver = self.placement.receivers[batch.rank]
        self.shape = (len(batch.local_experts), self.stride, batch.hidden)
        self.all_outputs = batch.random_rows([r.num_rows for r in self.placement.receivers], batch.hidden, 2)
        for outputs, receiver in zip(self.all_outputs, self.placement.receivers, strict=True):
            outputs[receiver.padding] = torch.nan
        self.outputs = batch.own(self.all_outputs).view(self.shape)

    def dispatch(self, buffer, **options):
        batch = self.batch
        options = CAST_FLAGS[self.cast] | options
        return buffer.low_latency_dispatch(batch.x, batch.ids, self.max_tokens, batch.experts, **options)

    def combine(self, buffer, handle, **options):
        return buffer.low_latency_combine(self.outputs, self.batch.ids, self.batch.weights, handle, **options)

    def _real_rows(self, tensor):
        return tensor.cpu().flatten(0, 1)[self.receiver.real_rows]

    def check_dispatch(self, result):
        batch, receiver = self.batch, self.receiver
        rows, counts, handle = result[:3]
        payloads = batch.all_x
        if self.cast:
            rows, scales = rows
            payloads, all_scales = zip(*(reference.cast_to_fp8(x, self.cast) for x in payloads), strict=True)
            width = all_scales[0].shape[1]
            assert scales.shape == (*self.shape[:2], width)
            assert scales.stride() == (width * self.stride, 1, self.stride)
            assert_same_bits(self._real_rows(scales), receiver.gather(all_scales), "scales")
        assert rows.shape == self.shape and rows.is_contiguous()
        assert_same_bits(self._real_rows(rows), receiver.gather(payloads), "recv_x")
        assert_same_bits(counts, torch.tensor(receiver.expert_counts, dtype=torch.int32), "recv_count")

        source_tokens, ranges, *sizes = handle
        assert type(handle) is tuple and sizes == [self.max_tokens, batch.hidden, batch.experts]
        assert (source_tokens.dtype, source_tokens.shape) == (torch.int32, self.shape[:2])
        assert self._real_rows(source_tokens).tolist() == [c.token for c in receiver.first_choice.values()]
        by_source = torch.tensor(receiver.counts_by_source, dtype=torch.int64).view(-1, batch.ranks)
        assert_same_bits(ranges, (by_source.cumsum(1) - by_source) << 32 | by_source, "layout_range")

    def check_sums(self, sums, active=None):
        rank = self.batch.rank
        options = dict(
            weights=self.batch.all_weights[rank], order="column", partial_sums=False, active=active
        )
        assert_same_bits(sums, reference.combine(self.placement, rank, self.all_outputs, **options), "sums")

    def round_trip(self, buffer, **flags):
        """Dispatch and combine with the stream `flags`, check both, and return the handle."""
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "num_rdma_bytes")  # Such a call would bypass the mailbox.
            result = finish(self.dispatch(buffer, **flags), **flags)
            self.check_dispatch(result)
            self.check_sums(finish(self.combine(buffer, result[2], **flags), **flags)[0])
        return result[2]


STREAM_FLAGS = ({}, dict(async_finish=True), dict(return_recv_hook=True))


def finish(result, async_finish=False, return_recv_hook=False):
    """Wait for a low-latency call in the way that its flags ask for."""
    *_, event, hook = result
    assert (event.event is not None, hook is not None) == (async_finish, return_recv_hook)
    if async_finish:
        event.current_stream_wait()
    if return_recv_hook:
        hook()
    return result


# Ways to edit random ids into the routings that have broken other libraries.
def only_first_experts(ids):
    return torch.where(ids < 2, ids, -1)


def nothing_routed(ids):
    return torch.full_like(ids, -1)


def repeat_first_column(ids):
    return ids[:, :1].expand_as(ids).contiguous()


@contextlib.contextmanager
def unusual_defaults(device):
    """BF16 as the default dtype, and a default device that is not the CPU."""
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device(device if device.type == "cuda" else "meta")
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)


@functools.cache
def _square(device):
    return torch.ones(2048, 2048, device=device)


def keep_stream_busy(device):
    """Queue some milliseconds of work, so that a call which skips a wait reads stale data."""
    if device.type == "cuda":
        for _ in range(8):
            _square(device) @ _square(device)


def late_copy(tensor):
    """Return a copy of `tensor` that holds zeros until the work queued on the current stream is done."""
    copy = torch.zeros_like(tensor)
    keep_stream_busy(tensor.device)
    return copy.copy_(tensor)
