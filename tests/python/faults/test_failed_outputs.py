"""A failed call never looks like an answer: every byte of its outputs is 0xFF, and its counts are zero."""

import contextlib
import signal
import subprocess
import sys

import pytest
import torch
from engine_calls import Combine, Dispatch, dispatch, explained, fails, round_trip
from engine_cases import TWO_STAGE, Case, assert_gaps_untouched, host_barrier, run_engines, set_mask, stall

import tokenferry
from reference import as_bytes
from tokenferry import InvalidArgument, Mismatch, PeerError, Timeout
from tokenferry._plan import Plan
from tokenferry.unstable import move_experts

WAYS = ["default", "general", "staged_two_stage", "two_nodes", "two_nodes_in_rounds"]
BY_TOKEN = Case(tokens=(6, 9), experts=4, hidden=512, capacity=15, max_tokens=9)
BY_EXPERT = BY_TOKEN.but(layout="by_expert", capacity=128)
STRIDED = BY_EXPERT.but(capacity=None, expert_stride=16)
SMALL = {"weights": True, "aux_weights": True, "sources": True, "origins": True}
DISPATCHES = [
    (BY_TOKEN, {"scales": (3, torch.uint8, "dense"), "out": "arena_odd", **SMALL}),
    (BY_TOKEN, {"cast": "fp8", "weights": True}),
    (BY_EXPERT, {"cast": "fp8", "column_major_scales": True, "zero_padding": True, **SMALL}),
    (BY_EXPERT, {"scales": (8, torch.uint8, "dense"), "swizzled_scales": True}),
    (BY_EXPERT, {"layout": "by_token", "scatter_out": "strided"}),
    (STRIDED, {"cast": "fp8_ue8m0", "column_major_scales": True, "split": True}),
    (STRIDED, {"out": "strided", "asynchronous": True}),
]
COMBINES = [
    (BY_TOKEN, {"values": True, "dtype": torch.float32, "out": "strided"}),
    (BY_EXPERT, {"weights": True, "biases": 1, "memory": "arena"}),
    (BY_EXPERT, {"cast": "fp8", "out": "odd"}),
    (STRIDED, {"split": True, "dtype": torch.float16}),
]


@contextlib.contextmanager
def new_outputs(engine):
    """Yield a list of the outputs that calls allocate. They start as ones, which the result might be."""
    made, allocate = [], engine._allocate

    def keep(shared, ordinary):
        tensors = allocate(shared, ordinary)
        for tensor in tensors:
            torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).fill_(1)
        made.extend(tensors)
        return tensors

    engine._allocate = keep
    yield made
    del engine._allocate


def assert_poisoned(*tensors):
    assert tensors
    for tensor in tensors:
        assert (as_bytes(tensor) == 0xFF).all(), (tensor.dtype, tensor.shape)


def check_failed(call, made, healthy=None):
    """`healthy` is a plan like the one that the call would have made."""
    with explained(call.case, call.options):
        if healthy is not None:
            (storage,) = [tensor for tensor in made if tensor.shape == healthy._storage.shape]
            plan = Plan(healthy._native, storage, None)
            for counts in (plan.expert_counts, plan.expert_offsets, plan.rank_offsets):
                assert not counts.cpu().any()
            made = [tensor for tensor in made if tensor is not storage]
        given = [call.inputs[name] for name in ("out", "scatter_out") if call.inputs.get(name) is not None]
        assert_poisoned(*made, *given)
        for tensor in given:
            assert_gaps_untouched(tensor)


def fail_by_mismatch(engine, start):
    if engine.rank == 1:
        with fails(engine, Mismatch):
            engine.barrier()
        return None
    with new_outputs(engine) as made, fails(engine, Mismatch):
        start()
    return made


def fail_by_timeout(engine, start):
    made = None
    host_barrier(engine.process_group)  # A timeout also fails a peer that is still in an earlier call.
    if engine.rank == 0:
        before, engine.native.timeout = engine.native.timeout, 0.02
        with new_outputs(engine) as made, fails(engine, Timeout):
            start()
        engine.native.timeout = before
    host_barrier(engine.process_group)
    engine.recover(0)
    return made


def fail_every_transfer(engine, fail):
    for case, options in DISPATCHES:
        healthy = dispatch(engine, case).plan
        for plan in (None, healthy):
            call = Dispatch(engine, case, **options)
            if made := fail(engine, lambda: call.start(plan).complete()):  # noqa: B023
                check_failed(call, made, None if plan else healthy)
        dispatch(engine, case, healthy)
    for case, options in COMBINES:
        plan = dispatch(engine, case, split="split" in options).plan
        call = Combine(engine, case, **options)
        if (made := fail(engine, lambda: call.start(plan).complete())) is not None:  # noqa: B023
            check_failed(call, made)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fail", [fail_by_mismatch, fail_by_timeout])
def test_transfers(threads, way, fail):
    run_engines(threads, 2, lambda engine: fail_every_transfer(engine, fail), way)


def test_scales_that_a_later_kernel_arranges(threads):
    tuning = {**TWO_STAGE, "scattered_scales_bytes": 0}
    run_engines(threads, 2, lambda engine: fail_every_transfer(engine, fail_by_mismatch), tuning=tuning)


@pytest.mark.parametrize("way", ["default", "two_nodes"])
def test_a_dispatch_behind_a_failed_balancing_and_moves_of_experts(threads, way):
    def run(engine):
        call = Dispatch(engine, BY_EXPERT, weights=True)
        call.routing.spare_experts = 1
        healthy = call.start().complete().plan
        engine.synchronize()
        if engine.rank == 0:
            call.routing.experts[2, 1] = 77
        with new_outputs(engine) as made, fails(engine, PeerError if engine.rank else InvalidArgument, 77):
            call.start()
        check_failed(call, made, healthy)
        (storage,) = [tensor for tensor in made if tensor.dtype == torch.int32]
        assert_poisoned(*(Plan(healthy._native, storage, None)._field(n) for n in ("slot_experts", "copies")))

        for name in ("fetch_experts", "return_gradients"):
            # The ninth pair takes a further call, which returns at once.
            own, spare = ([torch.ones(rows, 5).to(engine.device) for _ in range(9)] for rows in (2, 1))
            fail_by_mismatch(engine, lambda: move_experts(engine, name, healthy, own, spare))  # noqa: B023
            written, read = (spare, own) if name == "fetch_experts" else (own, spare)
            if engine.rank == 0:
                assert_poisoned(*written)
                assert all((tensor.cpu() == 1).all() for tensor in read)

    run_engines(threads, 2, run, way)


def sum_into_bias(engine):
    plan = dispatch(engine, BY_TOKEN).plan
    call = Combine(engine, BY_TOKEN, biases=1)
    call.inputs["out"] = call.inputs["bias"]
    return call.inputs["out"], lambda: call.start(plan)


def sum_into_gradients(engine):
    own, spare = (torch.ones(rows, 5).to(engine.device) for rows in (2, 1))
    copies = torch.tensor([[2], [0]], dtype=torch.int32).to(engine.device)
    return own, lambda: move_experts(engine, "return_gradients", copies, own, spare)


@pytest.mark.parametrize("prepare", [sum_into_bias, sum_into_gradients])
def test_a_sum_in_place_that_raised_cannot_be_repeated_unnoticed(threads, prepare):
    def run(engine):
        total, add = prepare(engine)
        if fail_by_mismatch(engine, add) is not None:
            assert_poisoned(total)

        # This sum goes well, but raises the failure of an earlier call.
        total.zero_()
        wrong = Dispatch(engine, BY_TOKEN.but(hidden=8 + engine.rank), split=True).start()
        if engine.on_gpu:
            stall(engine.device, 0.5)  # So that `receive` is too early to raise.
            wrong.complete()
            torch.cuda.current_stream().synchronize()
        else:
            engine.barrier()  # The next call makes the second half.
        with pytest.raises(Mismatch):
            add()
        engine.synchronize()
        assert_poisoned(total)

    run_engines(threads, 2, run, "general")


@pytest.mark.parametrize("way", ["default", "two_stage", "two_nodes"])
def test_ranks_that_differ_on_a_mask_get_a_mismatch(threads, way):
    case = Case(tokens=(400, 400, 400), experts=3, hidden=8, capacity=1200)

    def run(engine):
        set_mask(engine, *[[1], [0], []][engine.rank])  # Otherwise rank 1 would wait for rank 0.
        with fails(engine, Mismatch, "masked"):
            Dispatch(engine, case).start()
        host_barrier(engine.process_group)
        set_mask(engine)
        host_barrier(engine.process_group)
        round_trip(engine, case)

    run_engines(threads, 3, run, way)


@pytest.mark.parametrize("way", ["default", "two_nodes", "two_nodes_in_rounds"])
def test_ranks_that_differ_on_a_global_scale_get_a_mismatch(threads, way):
    def run(engine):
        x = BY_TOKEN.activations(engine.rank).to(engine.device)
        one, three = (torch.tensor([scale]).to(engine.device) for scale in (1.0, 3.0))
        for case, split in ((BY_TOKEN.but(capacity=None), False), (BY_TOKEN, False), (STRIDED, True)):

            def send(scale, routing=case.routing(engine.rank, engine.device), split=split):  # noqa: B008
                got = engine.dispatch(x, routing, cast="nvfp4", global_scale=scale, split=split)
                if split:
                    got.receive()
                engine.synchronize()

            with fails(engine, Mismatch, "global_scale", "rank 1 has 3"):
                send(three if engine.rank else None)
            send(one if engine.rank else None)
            send(three)

    run_engines(threads, 2, run, way)


def test_a_plan_whose_offsets_were_changed_is_refused(threads):
    def run(process_group, device):
        with tokenferry.Group(process_group, device=device) as group:
            x = BY_EXPERT.activations(group.rank).to(device)
            got = group.dispatch(x, BY_EXPERT.routing(group.rank, device))
            ends = got.plan.expert_offsets[1:]
            group.combine(got.x, got.plan)
            group.synchronize()
            host_barrier(process_group)
            ends -= 1
            for call, rows in ((group.combine, got.x), (group.dispatch, x)):
                with pytest.raises(InvalidArgument, match=r"plan\.expert_offsets was changed"):
                    call(rows, got.plan)
            group.synchronize()
            host_barrier(process_group)

    threads(2, run)


SERVER = """
import sys, time, torch, tokenferry

def serve(process_group):
    group = tokenferry.Group(process_group)
    x, graph = torch.ones(4, 512, device="cuda"), torch.cuda.CUDAGraph()
    routing = tokenferry.Routing(torch.tensor([[0, 1]] * 4).cuda(), 2, capacity=8)
    with torch.cuda.graph(graph):
        got = group.dispatch(x, routing)
        sums = group.combine(got.x, got.plan).x
    graph.replay()
    group.synchronize()
    assert (sums == 2).all()
    torch.distributed.barrier()
    if group.rank == 0:
        group.timeout = 0.3
        if sys.argv[1] == "evicted":
            time.sleep(1)
        for _ in range(20):
            graph.replay()
            assert sums.isnan().all() and not got.plan.expert_counts.any()
            time.sleep(0.05)
            if sys.argv[1] == "checks":
                try:
                    group.check()
                except tokenferry.Error:
                    group.timeout = 0.1
    elif sys.argv[1] == "evicted":
        group.mask(0)
    torch.distributed.barrier()

if __name__ == "__main__":
    tokenferry.launch(serve, 2, device="cuda")
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("server", "cause"), [("replays", "for rank 1"), ("evicted", "without rank 0"), ("checks", None)]
)
def test_a_server_that_only_replays_gets_nan_and_is_ended(device, tmp_path, server, cause):
    (tmp_path / "server.py").write_text(SERVER)
    ran = subprocess.run(
        [sys.executable, tmp_path / "server.py", server], capture_output=True, text=True, timeout=200
    )
    if cause is None:
        assert ran.returncode == 0, ran.stderr
    else:
        assert ran.stderr.count("a call failed") == ran.stderr.count("ending the process") == 1, ran.stderr
        assert cause in ran.stderr and f"signal {signal.SIGABRT.value}" in ran.stderr
