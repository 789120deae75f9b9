"""Order and state: calls in flight, masks, recovery, PyTorch's global modes, and CUDA graphs."""

import gc
import itertools
import os
import time

import pytest
import torch
from legacy_support import (
    STREAM_FLAGS,
    Batch,
    LowLatency,
    Normal,
    dispatch_arguments,
    finish,
    keep_stream_busy,
    low_latency_buffer,
    meet,
    normal_round_trip,
    unusual_defaults,
)

import tokenferry

HOOKED = dict(return_recv_hook=True)


def sends_do_not_wait(group, device):
    buffer, expected = low_latency_buffer(group), LowLatency(Batch(group, device))
    handle = expected.round_trip(buffer, **HOOKED)
    buffer.tokenferry.timeout = 20
    for turn in range(2):  # A rank finishes two sends before its peer has begun any.
        if turn == buffer.rank:
            dispatched, combined = (
                expected.dispatch(buffer, **HOOKED),
                expected.combine(buffer, handle, **HOOKED),
            )
            tokenferry.Event.record(device).synchronize()
        group.barrier().wait()
    expected.check_dispatch(finish(dispatched, **HOOKED))
    expected.check_sums(finish(combined, **HOOKED)[0])


def test_hooked_sends_do_not_wait_for_peers(processes):
    processes(2, sends_do_not_wait)


def two_in_flight(group, device):
    buffer = low_latency_buffer(group)
    steps = [LowLatency(Batch(group, device, seed=seed), cast="fp8") for seed in range(7)]
    dispatched, sums = [finish(steps[0].dispatch(buffer, **HOOKED), **HOOKED)], []
    for index, (step, following) in enumerate(itertools.pairwise(steps)):
        dispatched.append(following.dispatch(buffer, **HOOKED))
        combined = step.combine(buffer, dispatched[index][2], **HOOKED)
        hooks = [dispatched[-1][-1], combined[-1]]
        for hook in hooks[:: -1 if index % 2 else 1]:
            hook()
        sums.append(combined[0])
    # Results are the caller's own: all of them are still right after the later calls.
    for step, result in zip(steps, dispatched, strict=True):
        step.check_dispatch(result)
    for step, result in zip(steps[:-1], sums, strict=True):
        step.check_sums(result)


def test_two_calls_in_flight_with_hooks_in_either_order(processes):
    processes(4, two_in_flight)


def dropped_operands(group, device):
    buffer, batch = low_latency_buffer(group), Batch(group, device)
    expected = LowLatency(batch)

    def scribble():
        gc.collect()
        return [torch.full((1 << bits,), -1, device=device) for bits in range(4, 14) for _ in range(3)]

    for flags in STREAM_FLAGS:
        handle = expected.dispatch(buffer)[2]
        keep_stream_busy(device)
        operands = [tensor.clone() for tensor in (expected.outputs, batch.ids, batch.weights)]
        result = buffer.low_latency_combine(*operands, handle, **flags)
        del handle, operands
        scribble()
        expected.check_sums(finish(result, **flags)[0])

    normal = Normal(batch)
    handle = buffer.dispatch(**dispatch_arguments(buffer, batch))[4]
    keep_stream_busy(device)
    sums, _, event = buffer.combine(normal.outputs.clone(), handle, async_finish=True)
    del handle
    scribble()
    event.current_stream_wait()
    normal.check_sums(sums)


def test_handle_and_operands_may_be_dropped_before_the_call_has_run(processes):
    processes(2, dropped_operands)


def call_both_modes(buffer, normal, low_latency, flags):
    received = buffer.dispatch(**dispatch_arguments(buffer, normal.batch))
    counts = buffer.dispatch(
        **dispatch_arguments(buffer, normal.batch) | dict(topk_idx=None, topk_weights=None)
    )
    sums = buffer.combine(normal.outputs, received[4])[0]
    rows = finish(low_latency.dispatch(buffer, **flags), **flags)
    buffer.get_next_low_latency_combine_buffer(rows[2]).copy_(low_latency.outputs)
    weighted = finish(low_latency.combine(buffer, rows[2], zero_copy=True, **flags), **flags)[0]
    return received, counts[3], sums, rows, weighted


def check_both_modes(normal, low_latency, received, counts, sums, rows, weighted):
    normal.check_dispatch(received)
    normal.check_counts(counts)
    normal.check_sums(sums)
    low_latency.check_dispatch(rows)
    low_latency.check_sums(weighted)


def global_modes(group, device):
    batch = Batch(group, device)
    expected = Normal(batch), LowLatency(batch, cast="fp8")
    with unusual_defaults(device):
        buffer = low_latency_buffer(group, enable_shrink=True)
        buffer.clean_low_latency_buffer(16, 64, 8)
        results = [call_both_modes(buffer, *expected, flags) for flags in STREAM_FLAGS]
    buffer = low_latency_buffer(group)
    torch.use_deterministic_algorithms(True, warn_only=True)  # Fills every new tensor with NaN.
    for flags in STREAM_FLAGS * 3:
        keep_stream_busy(device)
        results.append(call_both_modes(buffer, *expected, flags))
    for result in results:
        check_both_modes(*expected, *result)


def test_modes_mix_under_unusual_defaults_and_deterministic_algorithms(processes):
    processes(2, global_modes)


def masked_ranks(buffer):
    status = torch.full((buffer.group_size,), 7, dtype=torch.int32, device=buffer.tokenferry.device)
    buffer.low_latency_query_mask_buffer(status)
    assert set(status.tolist()) <= {0, 1}
    return status.nonzero().flatten().tolist()


def reset(buffer):
    """vLLM's recovery."""
    meet(buffer)
    buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
    meet(buffer)
    buffer.low_latency_clean_mask_buffer()


def manual_masks(group, device):
    buffer, batch = low_latency_buffer(group, enable_shrink=True), Batch(group, device, top_k=4)
    assert masked_ranks(buffer) == []
    for rank in (0, 1, 3):
        buffer.low_latency_update_mask_buffer(rank, True)
    buffer.low_latency_update_mask_buffer(1)
    assert masked_ranks(buffer) == [0, 3]
    buffer.low_latency_clean_mask_buffer()
    assert masked_ranks(buffer) == []
    with pytest.raises(RuntimeError, match="rank_to_mask is 4; expected less than 4"):
        buffer.low_latency_update_mask_buffer(4, True)
    with pytest.raises(RuntimeError, match="mask_status has dtype"):
        buffer.low_latency_query_mask_buffer(torch.zeros(4, device=device))

    handle = LowLatency(batch).round_trip(buffer)
    meet(buffer)  # A call that rank 2 is still in would raise Masked.
    if buffer.rank != 2:
        buffer.low_latency_update_mask_buffer(2, True)
        for flags in STREAM_FLAGS:
            LowLatency(batch, masked={2}).round_trip(buffer, **flags)
    reset(buffer)
    assert masked_ranks(buffer) == []
    LowLatency(batch).check_sums(LowLatency(batch).combine(buffer, handle)[0])
    for flags in STREAM_FLAGS:
        LowLatency(batch).round_trip(buffer, **flags)
    normal_round_trip(buffer, batch)


def test_masked_rank_drops_out_and_rejoins_after_zeroing(processes):
    processes(4, manual_masks)


def survive(buffer, batch, flags):
    """Rank 1 falls silent in dispatch, and rank 3 in combine."""
    if buffer.rank == 1:
        return
    expected = LowLatency(batch, masked={1})
    result = finish(expected.dispatch(buffer, **flags), **flags)
    assert masked_ranks(buffer) == [1]
    expected.check_dispatch(result)
    if buffer.rank == 3:
        return
    sums = finish(expected.combine(buffer, result[2], **flags), **flags)[0]
    assert masked_ranks(buffer) == [1, 3]
    ids = batch.all_ids[batch.rank]
    expected.check_sums(sums, active=torch.where(ids // 2 == 3, -1, ids))
    LowLatency(batch, masked={1, 3}).round_trip(buffer, **flags)


def silent_peers(group, device, flags):
    buffer, batch = low_latency_buffer(group, enable_shrink=True), Batch(group, device, top_k=4)
    LowLatency(batch).round_trip(buffer, **flags)
    masked_ranks(buffer)
    meet(buffer)
    buffer.tokenferry.timeout = 1.5
    survive(buffer, batch, flags)
    reset(buffer)
    meet(buffer)
    if buffer.rank != 2:
        buffer.clean_low_latency_buffer(16, 64, 8)
        assert masked_ranks(buffer) == [2]
    buffer.tokenferry.timeout = 100
    reset(buffer)
    meet(buffer)
    LowLatency(batch).round_trip(buffer, **flags)


@pytest.mark.parametrize("flags", STREAM_FLAGS[::2], ids=["whole", "hooked"])
def test_shrink_masks_silent_peers(processes, flags):
    processes(4, silent_peers, flags)


def missed_first_call(group, device, earlier):
    buffer = low_latency_buffer(group, enable_shrink=True)
    missed, wanted = (LowLatency(Batch(group, device, seed=seed)) for seed in (1, 2))
    for _ in range(earlier):
        missed.round_trip(buffer)
    reset(buffer)
    meet(buffer)
    if buffer.rank == 0:
        buffer.tokenferry.timeout = 0.3
        missed.dispatch(buffer)
        assert masked_ranks(buffer) == [1]
        buffer.tokenferry.timeout = 100
    reset(buffer)
    meet(buffer)
    time.sleep(0.2 if buffer.rank == 0 else 0)
    wanted.round_trip(buffer)


@pytest.mark.parametrize("earlier", [0, 3])
def test_zeroing_forgets_a_first_call_that_a_rank_missed(processes, earlier):
    processes(2, missed_first_call, earlier)


def killed_peer(group, device):
    buffer, batch = low_latency_buffer(group, enable_shrink=True), Batch(group, device, top_k=4)
    LowLatency(batch).round_trip(buffer)
    meet(buffer)
    if buffer.rank == 2:
        time.sleep(0.5)  # The others leave the barrier, and wait for this rank in their dispatch.
        os._exit(1)
    buffer.tokenferry.timeout = 5
    for flags in STREAM_FLAGS:
        LowLatency(batch, masked={2}).round_trip(buffer, **flags)
    return masked_ranks(buffer)


@pytest.mark.cpu
def test_shrink_survives_a_killed_peer(processes):
    assert processes(3, killed_peer, may_die={2}) == [[2], [2], None]


def silent_peer_without_shrink(group, device):
    buffer, expected = low_latency_buffer(group), LowLatency(Batch(group, device))
    for flags in STREAM_FLAGS[::2]:
        meet(buffer)
        if buffer.rank == 0:
            buffer.tokenferry.timeout = 0.2
            with pytest.raises(RuntimeError, match="rank 1"):
                finish(expected.dispatch(buffer, **flags), **flags)
                buffer.tokenferry.synchronize()
            buffer.tokenferry.timeout = 100
        meet(buffer)
        buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
        meet(buffer)
        expected.round_trip(buffer, **flags)


def test_silent_peer_is_an_error_without_shrink_and_zeroing_recovers(processes):
    processes(2, silent_peer_without_shrink)


def captured(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def load(static, fresh):
    """Copy the inputs of `fresh` to the tensors of `static`, which a graph has captured."""
    static.outputs.copy_(fresh.outputs)
    for name in ("x", "ids", "weights"):
        getattr(static.batch, name).copy_(getattr(fresh.batch, name))


def low_latency_graphs(group, device, flags):
    buffer, graphs = low_latency_buffer(group, 8, 256), {}

    def step(tokens, seed):
        return LowLatency(Batch(group, device, tokens, hidden=256, seed=seed), 8, "fp8")

    def round_trip(static, zero_copy):
        result = finish(static.dispatch(buffer, **flags), **flags)
        if zero_copy:
            buffer.get_next_low_latency_combine_buffer(result[2]).copy_(static.outputs)
        return result, finish(static.combine(buffer, result[2], zero_copy=zero_copy, **flags), **flags)[0]

    for tokens in (1, 2, 4, 8):
        static = step(tokens, 0)
        graphs[tokens] = static, *captured(lambda s=static, t=tokens: round_trip(s, zero_copy=t == 4))
    for seed, tokens in enumerate((4, 1, 8, 8, 2, 1, 4), 1):
        (static, graph, (result, sums)), fresh = graphs[tokens], step(tokens, seed)
        load(static, fresh)
        graph.replay()
        fresh.check_dispatch(result)
        fresh.check_sums(sums)
        if seed % 3 == 0:  # Eager calls in between, an odd number of them, and no cleaning call.
            normal_round_trip(buffer, fresh.batch)
            fresh.check_dispatch(finish(fresh.dispatch(buffer, **flags), **flags))


@pytest.mark.gpu
@pytest.mark.parametrize("flags", STREAM_FLAGS, ids=["whole", "async", "hooked"])
def test_low_latency_graphs_replay_in_any_order(processes, flags):
    processes(2, low_latency_graphs, flags)


def normal_graph(group, device):
    buffer, static = low_latency_buffer(group), Normal(Batch(group, device), 32)

    def round_trip():
        result = buffer.dispatch(**dispatch_arguments(buffer, static.batch), num_worst_tokens=32)
        again = buffer.dispatch(static.batch.x, result[4])[0]
        return result, again, buffer.combine(static.outputs, result[4])[0]

    graph, (result, again, sums) = captured(round_trip)
    for seed in range(1, 4):
        fresh = Normal(Batch(group, device, seed=seed), 32)
        load(static, fresh)
        graph.replay()
        fresh.check_dispatch(result)
        fresh.check_rows(again, fresh.batch.all_x)
        fresh.check_sums(sums)


@pytest.mark.gpu
def test_normal_mode_with_num_worst_tokens_replays(processes):
    processes(2, normal_graph)
