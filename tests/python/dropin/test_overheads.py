"""What the buffers must not cost: further kernels, memory that outlives them, or `record_stream`."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import deep_ep
import tokenferry
from tokenferry.unstable import engine_of

TOKENS, HIDDEN, EXPERTS = 4, 128, 18
KINDS = ["normal", "low_latency", "elastic", "hybrid"]


def open_buffer(kind, group):
    if kind == "elastic":
        return deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=TOKENS, hidden=HIDDEN)
    if kind == "hybrid":
        return deep_ep.HybridEPBuffer(group, HIDDEN, TOKENS, EXPERTS // group.size())
    return deep_ep.Buffer(group, 1 << 20, 4 << 20, low_latency_mode=kind == "low_latency")


def make_inputs(device):
    """Each token has one expert and the weight 1, so that a round trip returns it."""
    x = torch.arange(1, TOKENS * HIDDEN + 1).view(TOKENS, HIDDEN).bfloat16()
    ids = torch.arange(TOKENS)[:, None] * 5
    return [part.to(device) for part in (x, ids, torch.ones(TOKENS, 1), torch.arange(EXPERTS) == ids)]


def round_trip(kind, buffer, inputs, asynchronous=False, wait=lambda event: None):
    """Return the sums and the handle, with no wait on the host."""
    x, ids, weights, chosen = inputs
    if kind == "hybrid":
        rows, *_, handle = buffer.dispatch_with_permute(
            hidden=x, routing_map=chosen, num_permuted_tokens=64, non_blocking=True
        )
        return buffer.combine_with_unpermute(hidden=rows, handle=handle)[0], handle
    if kind == "normal":
        *layout, event = buffer.get_dispatch_layout(ids, EXPERTS, async_finish=asynchronous)
        wait(event)
        per_rank, per_node, per_expert, in_rank = layout
        rows, *_, handle, event = buffer.dispatch(
            x, None, per_rank, per_node, in_rank, per_expert, ids, weights, 1, 64, async_finish=asynchronous
        )
        wait(event)
        sums, _, event = buffer.combine(rows, handle, async_finish=asynchronous)
    elif kind == "low_latency":
        rows, _, handle, event, _ = buffer.low_latency_dispatch(
            x, ids, TOKENS, EXPERTS, use_fp8=False, async_finish=asynchronous
        )
        wait(event)
        sums, event, _ = buffer.low_latency_combine(rows, ids, weights, handle, async_finish=asynchronous)
    else:
        flag = {"async_with_compute_stream": asynchronous}
        rows, *_, handle, event = buffer.dispatch(x, ids, weights, None, EXPERTS, do_cpu_sync=False, **flag)
        wait(event)
        sums, _, event = buffer.combine(rows, handle, **flag)
    wait(event)
    return sums, handle


class Kernels(TorchDispatchMode):
    """Lists the PyTorch operations that read or write data."""

    def __init__(self):
        super().__init__()
        self.names = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # The default imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or func.__name__.startswith(("empty", "as_strided_", "set_"))):
            self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def list_kernels(group, device, kind):
    buffer, inputs = open_buffer(kind, group), make_inputs(device)
    round_trip(kind, buffer, inputs)
    with Kernels() as kernels:
        sums, _ = round_trip(kind, buffer, inputs)
    assert torch.equal(sums, inputs[0])
    group.barrier()
    return kernels.names


# With more than 8 ranks, the layout also has counts per node.
@pytest.mark.cpu
@pytest.mark.parametrize(("kind", "ranks"), [*((kind, 2) for kind in KINDS), ("normal", 9)])
def test_adapters_add_no_kernel(threads, monkeypatch, kind, ranks):
    monkeypatch.setenv("TOKENFERRY_POISON", "0")
    assert threads(ranks, list_kernels, kind) == [[]] * ranks


def drop_each(group, device):
    inputs = make_inputs(device)
    for kind in KINDS:
        buffer = open_buffer(kind, group)
        round_trip(kind, buffer, inputs, asynchronous=True, wait=lambda event: event.current_stream_wait())
        owners = [weakref.ref(part) for part in (buffer, buffer.tokenferry, engine_of(buffer.tokenferry))]
        del buffer
        assert [owner() for owner in owners] == [None] * 3, kind

    own = tokenferry.Group(group)
    x, routing = inputs[0], tokenferry.Routing(inputs[1], EXPERTS, capacity=TOKENS)
    own.dispatch(x, routing, split=True)
    got = own.dispatch(x.clone().requires_grad_(), routing)
    sums = own.combine(got.x * 2, got.plan).x
    engine = weakref.ref(engine_of(own))
    del own
    assert engine() is None
    assert torch.equal(sums, x * 2)


def test_a_dropped_group_or_buffer_goes_without_the_collector(threads):
    gc.disable()
    try:
        threads(1, drop_each)
    finally:
        gc.enable()


def stall_then_litter(buffer, device):
    """Return a `wait` that first overwrites whatever memory PyTorch takes for free."""
    stream = buffer.get_comm_stream()

    def wait(event):
        for size in [512, 2048, 32768] * 4:
            torch.full((size,), -1, dtype=torch.int8, device=device)
        event.current_stream_wait()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)

    return wait


def count_records(group, device, kind):
    buffer, inputs = open_buffer(kind, group), make_inputs(device)
    inputs[0] = inputs[0].T.contiguous().T  # The call makes a copy, which must be held too.
    wait = stall_then_litter(buffer, device)
    record, records = torch.Tensor.record_stream, []

    def recording(tensor, stream):
        records.append(tensor.shape)
        record(tensor, stream)

    with mock.patch.object(torch.Tensor, "record_stream", recording):
        for _ in range(2):
            assert torch.equal(round_trip(kind, buffer, inputs, True, wait)[0], inputs[0])
        waited = len(records)
        if kind == "low_latency":
            buffer.low_latency_dispatch(*inputs[:2], TOKENS, EXPERTS, async_finish=True)
            assert len(records) > waited, "an event that nobody waited for must still protect its tensors"
    buffer.tokenferry.synchronize()
    return records[:waited]


@pytest.mark.gpu
@pytest.mark.parametrize("avoid", ["0", "1"])
@pytest.mark.parametrize("kind", KINDS[:3])
def test_asynchronous_calls_hold_their_tensors(threads, monkeypatch, kind, avoid):
    monkeypatch.setenv("EP_AVOID_RECORD_STREAM", avoid)
    (shapes,) = threads(1, count_records, kind)
    if kind == "normal" and avoid == "1":
        assert shapes == [(1,), (EXPERTS,), (TOKENS, 1)] * 2  # The layout's small counts.
    else:
        assert (shapes == []) == (kind == "low_latency" or avoid == "1")
