"""What current releases of DeepEP's clients do beyond its documented calls."""

import itertools

import pytest
import torch
import torch.distributed as dist
from legacy_support import (
    STREAM_FLAGS,
    Batch,
    LowLatency,
    Normal,
    dispatch_arguments,
    low_latency_buffer,
    meet,
    normal_round_trip,
)

import reference
from deep_ep import Buffer, HybridEPBuffer
from reference import assert_same_bits


def lightllm(group, device):
    size = Buffer.get_low_latency_rdma_size_hint(16, 64, group.size(), 8) + 4096
    batch = Batch(group, device)
    for shrink in False, True:
        buffer = Buffer(
            group,
            1 << 20,
            size,
            True,
            enable_shrink=shrink,
            use_fabric=True,
            allow_nvlink_for_normal_mode=False,
        )
        workspace = buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True)
        assert workspace.shape == (size,)
        for value, flags in zip((255, 0, 1), STREAM_FLAGS, strict=True):
            LowLatency(batch).round_trip(buffer, **flags)
            expected, result = Normal(batch), buffer.dispatch(**dispatch_arguments(buffer, batch))
            if group.rank() == 0 and not shrink:
                workspace.zero_()
            workspace.fill_(value)
            expected.check_sums(buffer.combine(expected.outputs, result[4])[0])
            normal_round_trip(buffer, batch)
            assert (workspace == value).all()
            buffer.clean_low_latency_buffer(16, 64, 8)
        LowLatency(batch).round_trip(buffer)

    # vLLM's recovery, on the same buffer, after rank 0 has made calls alone.
    meet(buffer)  # A call that a peer is still in would raise Masked.
    if group.rank() == 0:
        for rank in range(1, group.size()):
            buffer.low_latency_update_mask_buffer(rank, True)
        LowLatency(batch, masked=set(range(1, group.size()))).round_trip(buffer)
    meet(buffer)
    buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
    buffer.low_latency_clean_mask_buffer()
    assert not workspace.any()
    dist.barrier(group)
    LowLatency(batch).round_trip(buffer)


def lightllm_with_a_decode_buffer(group, device):
    buffer, expected = low_latency_buffer(group), LowLatency(Batch(group, device))
    workspace = buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True)
    for write in torch.Tensor.random_, lambda view: view.zero_():
        expected.round_trip(buffer, return_recv_hook=True)
        if group.rank() == 0:
            write(workspace)
        buffer.clean_low_latency_buffer(16, 64, 8)
    expected.round_trip(buffer)


def test_a_workspace_beside_a_separate_prefill_buffer_may_be_zeroed_on_one_rank(processes):
    processes(2, lightllm_with_a_decode_buffer)


def test_the_rdma_buffer_is_a_workspace_that_no_call_depends_on(processes):
    processes(2, lightllm)


class SavesTheHandle(torch.autograd.Function):
    """xtuner's habit. `x` only stands for the activations."""

    @staticmethod
    def forward(ctx, x, handle, use):
        ctx.save_for_backward(*handle)
        ctx.use = use
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.use(ctx.saved_tensors)
        return gradient, None, None


HOOKS = [
    (torch.Tensor.detach, lambda saved: saved),
    (lambda entry: (entry.device, entry.to("cpu", copy=True)), lambda saved: saved[1].to(saved[0])),
    # Only large tensors are offloaded, and ranks receive different numbers of rows.
    (lambda entry: entry.clone() if entry.numel() > 12 else entry, lambda saved: saved),
]


def xtuner(group, device):
    buffer, ranks = Buffer(group), group.size()
    batch = Batch(group, device, [20, 0, 9][:ranks], experts=9, top_k=3, edit=lambda ids: ids % 4)
    used = []
    for hooks, worst in itertools.product(HOOKS, (None, 40)):
        expected = Normal(batch, worst)
        arguments = dispatch_arguments(buffer, batch) | dict(num_worst_tokens=worst or 0)
        handle, original = (buffer.dispatch(**arguments)[4] for _ in range(2))

        def use(saved, expected=expected, original=original):
            expected.check_rows(buffer.dispatch(batch.x, handle=saved)[0], batch.all_x)
            sums, _, event = buffer.combine(expected.outputs, saved, async_finish=True)
            event.current_stream_wait()
            if len(saved) == 6:
                expected.check_sums(sums)
            else:  # Sums across nodes round differently.
                assert_same_bits(sums, buffer.combine(expected.outputs, original)[0])
            used.append(saved)

        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            loss = SavesTheHandle.apply(torch.ones((), requires_grad=True), handle, use)
        del handle
        loss.backward()
    assert len(used) == 2 * len(HOOKS)

    # A map that no longer says what it said to the dispatch is refused, not followed.
    arguments = dispatch_arguments(buffer, batch)
    rows, *_, handle, _ = buffer.dispatch(**arguments)
    arguments["is_token_in_rank"].fill_(True)
    with pytest.raises(RuntimeError, match="but has room for"):
        buffer.combine(rows, [entry.clone() for entry in handle])
    normal_round_trip(buffer, Batch(group, device, top_k=1))


def test_a_handle_works_from_copies_of_its_tensors(processes):
    processes(3, xtuner)


@pytest.mark.nodes
def test_copies_of_a_handle_work_across_nodes(processes, monkeypatch):
    monkeypatch.setenv("TOKENFERRY_RANKS_PER_NODE", "2")
    processes(3, xtuner)


def automodel(group, device):
    from hybrid_ep_cpp import HybridEpConfigInstance

    assert hasattr(HybridEpConfigInstance(), "topk")
    batch, buffer, rank = Batch(group, device, top_k=3), HybridEPBuffer(group, 64, 16, 4), group.rank()
    all_probs = batch.random_rows([16, 16], 8, 5, torch.float32)
    probs, ids = batch.own(all_probs), batch.ids.short()
    by_token, by_expert = (
        reference.Placement(batch.all_ids, 8, layout).receivers[rank] for layout in ("by_token", "by_expert")
    )
    wanted = torch.stack(
        [all_probs[each.source][each.token, each.expert] for each in by_expert.first_choice.values()]
    )
    chosen = (batch.ids[:, :, None] == torch.arange(8, device=device)).any(1)
    for topk_weights in None, batch.weights:
        call = dict(hidden=batch.x, topk_idx=ids, topk_weights=topk_weights, num_of_experts=8, probs=probs)
        handle = None
        for _ in range(2):
            _, received, _, handle = buffer.dispatch(**call, handle=handle)
            assert_same_bits(received, by_token.gather(all_probs))
        handle = None
        for _ in range(2):
            rows, received, _, _, handle = buffer.dispatch_with_permute(**call, handle=handle)
            assert_same_bits(received, wanted)
        returned = buffer.combine_with_unpermute(hidden=rows, probs=received, handle=handle)[1]
        assert torch.equal(returned, probs * chosen) and handle[9].topk == 3
    with pytest.raises(RuntimeError, match=r"probs has shape \[16, 3\]"):
        buffer.dispatch_with_permute(**call | dict(probs=batch.weights))


def test_dense_probs_travel_with_ids(processes):
    processes(2, automodel)
