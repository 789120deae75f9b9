"""Small calls: that they give the reference's bits, and that on a GPU they take the low-latency algorithm
unless a peer cannot."""

import os
import random

import pytest
import torch
from engine_calls import Combine, Dispatch, combine, dispatch, fails
from engine_cases import (
    KIB,
    MIB,
    Case,
    decode_with,
    host_barrier,
    open_engine,
    run_engines,
    set_mask,
    stall,
    upload,
)
from test_engine_properties import ROUNDS, draw_combine, draw_dispatch

import tokenferry
from reference import as_bytes, assert_same_bits

WAYS = ("default", "tagged", "untagged", "some_tagged")
BASE = Case(tokens=(5, 9, 3), experts=12, top_k=4, hidden=512, capacity=80, max_tokens=64)
# Hidden size, top-k and experts.
SERVED_SHAPES = [(7168, 8, 256), (2048, 8, 128), (2880, 4, 128), (4096, 10, 512), (2048, 6, 64)]


def has_low_latency(engine):
    capable = engine.on_gpu and torch.cuda.get_device_capability(engine.device) >= (9, 0)
    return capable and os.environ.get("TOKENFERRY_SIMULATE_PCIE") != "1"


def assert_algorithm(engine, plan, low_latency):
    assert (plan._storage[4].item() != 0) == (low_latency and has_low_latency(engine))


def draw_case(rng, ranks, usual):
    experts = rng.choice([2 * ranks, 32 * ranks, rng.randint(1, 70)])
    tokens = tuple(rng.choice([0, 1, rng.randint(2, 12), rng.randint(13, 70)]) for _ in range(ranks))
    case = Case(
        tokens=tokens,
        experts=experts,
        top_k=rng.randint(1, min(experts, rng.choice([4, 8, 12, 32]))),
        hidden=rng.choice([16, 96, 512, 1536, 2880, 3200] + ([] if usual else [7, 200])),
        dtype=rng.choice([torch.bfloat16, torch.float8_e4m3fn]),
        pattern=rng.choice(["distinct", "skewed", "sparse"] + ([] if usual else ["repeats"])),
        routing_dtype=rng.choice([torch.int64, torch.int32]),
        layout=rng.choice(["by_token", "by_expert"]),
        alignment=rng.choice([1, 1, 3, 16]),
        max_tokens=max(tokens) + 1,
        masked=(rng.randrange(ranks),) if ranks > 2 and rng.random() < 0.15 else (),
        seed=rng.getrandbits(24),
    )
    roomy = usual or rng.random() < 0.7
    if rng.random() < 0.35:
        stride = sum(tokens) + 1 if roomy else rng.randint(1, sum(tokens) + 1)
        pattern = rng.choice([case.pattern, "repeats"])
        return case.but(layout="by_expert", alignment=1, expert_stride=stride, pattern=pattern)
    needed = [receiver.num_rows for receiver in case.placement.receivers]
    if roomy:
        return case.but(capacity=max(needed) + rng.randint(0, 9))
    return case.but(capacity=tuple(rng.randint(rows // 2, rows) for rows in needed))


def check_random_steps(engine, seed, cases):
    """In a usual step every rank can take the algorithm. In the others, some may have reasons not to."""
    for index in range(cases * ROUNDS):
        shared, own = random.Random(f"{seed} {index}"), random.Random(f"{seed} {index} {engine.rank}")
        usual = index % 3 != 2
        case = draw_case(shared, engine.size, usual)
        set_mask(engine, *case.masked)
        route = {"asynchronous": False, "split": shared.random() < 0.4}
        aligned = usual or own.random() < 0.7
        options = draw_dispatch(shared, own) | route | {"aux_weights": False}
        byte_scales = "scales" in options and options["scales"][1] == torch.uint8
        if aligned:
            options |= {"memory": "dense", "arena_outputs": True, "out": own.choice([None, "arena"])}
            options["column_major_scales"] = bool(options.get("column_major_scales")) and not byte_scales
        if byte_scales:
            options["scales"] = (4 * options["scales"][0], torch.uint8, "dense" if aligned else "transposed")
        plan = dispatch(engine, case, **options).plan
        if usual:
            assert_algorithm(engine, plan, engine.rank not in case.masked)
        for _ in range(2):
            options = draw_combine(shared, own, case) | route
            options |= {"values": False, "sum_values": 0, "node_sums": None}
            options |= {"dtype": torch.bfloat16, "hidden": shared.choice([case.hidden, 8, 1000, 4104])}
            memories = shared.choice([["arena"], ["dense"], ["arena", "arena_strided", "dense", "strided"]])
            if aligned:
                options |= {"memory": own.choice(memories), "out": own.choice([None, "strided"])}
            combine(engine, case, plan, **options)
        host_barrier(engine.process_group)


@pytest.mark.parametrize("way", WAYS[1:])
@pytest.mark.parametrize(("ranks", "cases"), [(1, 12), (2, 14), (3, 12), (8, 3)])
def test_random_steps(threads, way, ranks, cases):
    run_engines(
        threads,
        ranks,
        lambda engine: check_random_steps(engine, f"{way} {ranks}", cases),
        way,
        mailbox_bytes=64 * MIB,
    )


def steps_in_a_process(process_group, device):
    with open_engine(process_group, device, "some_tagged", mailbox_bytes=64 * MIB) as engine:
        check_random_steps(engine, "processes", 5)


def test_random_steps_between_processes(processes):
    processes(3, steps_in_a_process)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("layout", ["by_token", "by_expert"])
def test_the_most_tokens_beside_few_and_none(threads, way, layout):
    case = Case(tokens=(256, 1, 0, 33), experts=64, top_k=8, hidden=384, layout=layout, capacity=1000)

    def run(engine):
        plan = dispatch(engine, case, weights=True, cast="fp8").plan
        assert_algorithm(engine, plan, True)
        for memory in ("arena", "dense"):
            combine(engine, case, plan, memory=memory, weights=layout == "by_expert")

    run_engines(threads, 4, run, way)


def test_ranks_push_their_rows_in_stages_of_different_widths(threads):
    case = Case(tokens=(256, 1, 0, 130), experts=16, top_k=8, hidden=4096, layout="by_expert", capacity=1000)

    def run(engine):
        plan = dispatch(engine, case).plan
        assert_algorithm(engine, plan, True)
        combine(engine, case, plan, weights=True, partial_sums=False)

    run_engines(threads, 4, run, "untagged", sms=5)


def repeat_an_id_on_rank_1(rank, ids):
    ids[:, 1] = ids[:, 0] if rank == 1 else ids[:, 1]
    return ids


@pytest.mark.parametrize("way", ["tagged", "untagged"])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        BASE.but(tokens=(5, 257, 3), capacity=300),
        BASE.but(layout="by_expert", pattern=repeat_an_id_on_rank_1),
    ],
    ids=["many tokens", "repeated ids"],
)
def test_ranks_fall_back_with_one_that_takes_the_throughput_algorithm(threads, way, split, case):
    def run(engine):
        own = case.but(max_tokens=case.tokens[engine.rank])
        for payload in ({"scales": (5, torch.float32, "dense")}, {"cast": "fp8_ue8m0"}):
            call = Dispatch(engine, own, weights=True, split=split, **payload)
            call.routing.experts = call.routing.experts.clone()
            call.start()
            # Once the first half has run, the caller may use its operands for something else.
            for operand in (call.routing.experts, *call.inputs.values()) if split else ():
                if operand is not None:
                    operand.copy_(torch.zeros(operand.shape, dtype=operand.dtype))
            plan = call.finish().plan
            # The halves of a split call choose on each rank alone.
            if not split:
                assert_algorithm(engine, plan, False)
            combine(engine, own, plan, split=split)
            assert_algorithm(engine, dispatch(engine, BASE, split=split).plan, True)

    run_engines(threads, 3, run, way)


@pytest.mark.parametrize("way", ["tagged", "untagged"])
def test_only_packets_reach_outputs_outside_the_arena(threads, way):
    def run(engine):
        case = BASE.but(tokens=(5, 0, 3))
        plan = dispatch(engine, case, weights=True, arena_outputs=engine.rank != 1).plan
        assert_algorithm(engine, plan, way == "tagged")
        combine(engine, case, plan)

    run_engines(threads, 3, run, way)


def test_rows_go_as_packets_only_if_the_call_before_has_been_received(threads):
    def run(engine):
        for received in (False, True):
            split = Dispatch(engine, BASE.but(seed=1), split=True).start()
            if received:
                split.complete()
            assert_algorithm(engine, dispatch(engine, BASE, arena_outputs=False).plan, received)
            if not received:
                split.complete()
            split.check()

    run_engines(threads, 3, run, "tagged")


def test_a_rank_two_calls_ahead_leaves_a_slow_reader_its_packets(threads):
    """Rank 1 has all the sums to do, on one SM, while rank 0 runs on through a split call."""
    case = Case(tokens=(0, 64), experts=8, top_k=4, hidden=4096, capacity=64, max_tokens=64)

    def run(process_group, device):
        with open_engine(process_group, device, "tagged", sms=(16, 1)[process_group.rank()]) as engine:
            plan = dispatch(engine, case).plan
            first, third = Combine(engine, case), Combine(engine, case, biases=1)
            second = Dispatch(engine, BASE.but(tokens=(1, 1)), split=True)
            for _ in range(3):
                host_barrier(process_group)
                stall(device, 0.02)
                first.start(plan)
                second.start()
                third.start(plan)
                second.finish()
                first.finish()
                third.finish()

    threads(2, run)


@pytest.mark.parametrize("way", ["tagged", "untagged"])
@pytest.mark.parametrize(
    ("changes", "word"),
    [({"experts": 900}, "num_experts"), ({"hidden": 4096}, "hidden"), ({"top_k": 2}, "top_k")],
)
def test_a_mismatch_is_an_error_and_the_next_step_works(threads, way, changes, word):
    def run(engine):
        with fails(engine, tokenferry.Mismatch, word):
            Dispatch(engine, BASE.but(**changes) if engine.rank == 2 else BASE).start()
        plan = dispatch(engine, BASE).plan
        with fails(engine, tokenferry.Mismatch, "operation"):
            Combine(engine, BASE).start(plan) if engine.rank == 0 else Dispatch(engine, BASE).start()
        combine(engine, BASE, plan)

    run_engines(threads, 3, run, way)


@pytest.mark.parametrize("way", ["tagged", "untagged"])
def test_no_warp_of_a_rank_without_tokens_gets_the_next_epoch(threads, device, way):
    """Such a rank ends its call just after it has begun, while loads may still be on their way."""
    case = Case(tokens=(1, 0), experts=64, top_k=4, hidden=1536, capacity=9, max_tokens=2)

    def run(engine):
        plan = dispatch(engine, case).plan
        back = Combine(engine, case, memory="arena")
        host_barrier(engine.process_group)
        for _ in range(10_000 if device.type == "cuda" else 100):
            back.start(plan)
        back.finish()

    run_engines(threads, 2, run, way)


@pytest.mark.parametrize("way", ["tagged", "untagged"])
def test_two_microbatches_reuse_the_slots_while_ranks_drift_apart(threads, device, way):
    def run(engine):
        rng = random.Random(engine.rank)
        cases = [BASE.but(seed=seed, tokens=(seed % 7, 9, seed % 3)) for seed in range(8)]
        sends = [Dispatch(engine, case, weights=True, split=True) for case in cases]
        backs = [Combine(engine, case, split=True) for case in cases]
        for first in range(0, len(cases), 2):
            pair = (first, first + 1)
            for index in pair:
                sends[index].start()
            for index in pair:
                stall(device, rng.random() / 500)
                backs[index].start(sends[index].complete().plan)
            for index in pair:
                backs[index].complete()
        engine.synchronize()
        for call in sends + backs:
            call.check()
        for call in sends:
            assert_algorithm(engine, call.result.plan, True)

    run_engines(threads, 3, run, way)


@pytest.mark.parametrize("split", [False, True])
def test_a_packet_does_not_outlive_its_tag(threads, device, split):
    """The same tags come again after 2^32 calls. A late rank's rows must not be taken from the last time."""

    def run(engine):
        epoch = engine.state()[:8].view(torch.int64)

        def steps_after(last_epoch, seed, low_latency, late=False):
            host_barrier(engine.process_group)
            epoch.copy_(torch.tensor([last_epoch]))
            for step, expected in enumerate(low_latency):
                case = BASE.but(seed=seed + step)
                send, back = (
                    Dispatch(engine, case, weights=True, split=split),
                    Combine(engine, case, split=split),
                )
                stall(device, 0.01 * (late and engine.rank == 1))
                assert_algorithm(engine, send.start().finish().plan, expected or split)
                stall(device, 0.01 * (late and engine.rank == 2))
                back.start(send.result.plan).finish()

        steps_after(100, 0, [True, True])
        steps_after(2**32 - 7, 10, [True, False, False, True, True])
        steps_after(2**32 + 100, 20, [True, True], late=True)

    run_engines(threads, 3, run, "tagged")


@pytest.mark.parametrize("last_epoch", [2**32 - 7, 2**32 - 8, 2**36 - 7, 2**36 - 8])
def test_ranks_that_choose_differently_meet_where_tags_and_epochs_wrap(threads, last_epoch):
    def run(engine):
        engine.state()[:8].view(torch.int64).copy_(torch.tensor([last_epoch]))
        host_barrier(engine.process_group)
        tokens = (5, 300, 3)
        for step in range(6):
            case = BASE.but(tokens=tokens, capacity=400, max_tokens=tokens[engine.rank], seed=step)
            combine(engine, case, dispatch(engine, case).plan)

    run_engines(threads, 3, run)


def test_a_small_staging_area_has_a_small_packet_buffer(threads):
    def run(engine):
        for tokens in (1, 4, 16, 64):
            case = Case(tokens=(tokens, 2), hidden=2048, layout="by_expert", capacity=200)
            plan = dispatch(engine, case).plan
            assert_algorithm(engine, plan, True)
            combine(engine, case, plan)

    run_engines(threads, 2, run, staging_bytes=4096 * KIB, tuning=decode_with(64 * MIB))


@pytest.mark.parametrize("unusual", ["repeated ids", "many tokens"])
def test_no_rank_waits_for_the_second_half_of_a_peer(threads, unusual):
    if unusual == "repeated ids":
        case = BASE.but(pattern=lambda rank, ids: ids * 0 if rank == 0 else ids)
    else:
        case = BASE.but(tokens=(257, 9, 3), capacity=300, max_tokens=257)

    def run(engine):
        call = Dispatch(engine, case, split=True).start()
        for turn in range(engine.size):
            if turn == engine.rank:
                call.finish()
            host_barrier(engine.process_group)

    run_engines(threads, 3, run)


def test_a_split_combine_reads_x_in_its_first_half_when_only_a_peer_has_signals(threads):
    def run(engine):
        ids, x = upload(torch.tensor([[0, 1]]), engine), upload(torch.ones(1, 512).bfloat16(), engine)
        routing = tokenferry.Routing(ids, 2, layout="by_expert", expert_stride=2, max_tokens=1)
        got = engine.dispatch(x, routing, split=True)
        got.receive()
        signals = {"signals": upload(torch.ones(1, dtype=torch.int32), engine), "signal_value": 1}
        sums = engine.combine(got.x, got.plan, split=True, **(signals if engine.rank == 0 else {}))
        got.x.copy_(torch.full(got.x.shape, 100, dtype=torch.bfloat16))
        sums.receive()
        engine.synchronize()
        assert sums.x.cpu().unique().tolist() == [2]

    run_engines(threads, 2, run)


@pytest.mark.parametrize("way", ["tagged", "untagged", "staged"])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("memory", "dtype"), [("arena", torch.int32), ("dense", torch.int64)])
def test_a_combine_refuses_other_ids_than_its_dispatch_had(threads, way, split, memory, dtype):
    case = BASE.but(tokens=(5, 9), layout="by_expert")

    def run(engine):
        plan = dispatch(engine, case, split=split).plan
        rows = upload(torch.ones(case.capacity, case.hidden, dtype=torch.bfloat16), engine, memory)
        ids = case.ids[engine.rank].to(dtype, copy=True)
        ids[0, 1] = -1
        same = upload(ids.clone(), engine)
        ids[3] = ids[3].roll(1)
        changed = upload(ids, engine)
        out = upload(torch.zeros(len(ids), case.hidden, dtype=torch.bfloat16), engine)

        def send_back(active):
            got = engine.combine(rows, plan, active=active, active_are_ids=True, out=out, split=split)
            if split:
                got.receive()
            engine.synchronize()

        send_back(same)
        assert torch.equal(out[:, 0].cpu().long(), (same.cpu() >= 0).sum(1))
        host_barrier(engine.process_group)
        with pytest.raises((tokenferry.InvalidArgument, tokenferry.PeerError), match="expert id"):
            send_back(changed)
        host_barrier(engine.process_group)
        assert out.cpu().isnan().all()

    run_engines(threads, 2, run, way)


def steps_without_atomics(process_group, device):
    if process_group.rank() == 1:
        os.environ["TOKENFERRY_SIMULATE_PCIE"] = "1"
    with open_engine(process_group, device) as engine:
        case = BASE.but(tokens=(5, 9))
        plan = dispatch(engine, case, weights=True).plan
        assert_algorithm(engine, plan, False)
        combine(engine, case, plan)


@pytest.mark.gpu
def test_no_rank_sends_packets_if_one_lacks_peer_atomics(device):
    tokenferry.launch(steps_without_atomics, 2, device, device=device.type)


def server_steps(process_group, device, seed):
    """Return the bytes of every output of some steps with the shapes that servers send."""
    shared, outputs = random.Random(seed), []
    with open_engine(process_group, device, mailbox_bytes=96 * MIB) as engine:
        for _ in range(4):
            hidden, top_k, experts = shared.choice(SERVED_SHAPES)
            tokens = shared.choice([1, 8, 40, 128])
            tokens = tuple(shared.choice([tokens, shared.randint(0, tokens)]) for _ in range(engine.size))
            case = Case(tokens, experts, top_k, hidden, max_tokens=128, seed=shared.getrandbits(24))
            layout = shared.choice(["by_token", "by_expert"])
            case = case.but(layout=layout, capacity=sum(tokens) * (1 if layout == "by_token" else top_k))
            split, cast = shared.random() < 0.4, shared.choice([None, "fp8", "fp8_ue8m0"])
            draw = {"generator": case.generator("rows", engine.rank)}
            x = upload(torch.randn(tokens[engine.rank], hidden, **draw).bfloat16(), engine)
            weights = upload(case.weights("weights", engine.rank), engine)
            routing = case.routing(engine.rank, engine.device)
            got = engine.dispatch(x, routing, cast=cast, weights=weights, zero_tail=True, split=split)
            if split:
                got.receive()
            engine.synchronize()
            assert_algorithm(engine, got.plan, True)
            rows = torch.randn(case.capacity, hidden, **draw).bfloat16()
            sums = engine.combine(
                upload(rows, engine, shared.choice(["arena", "dense"])),
                got.plan,
                weights=weights if layout == "by_expert" else None,
                partial_sums=shared.random() < 0.5,
                split=split,
            )
            if split:
                sums.receive()
            engine.synchronize()
            made = (got.x, got.scales, got.ids, got.weights, got.plan.expert_offsets, sums.x)
            outputs += [as_bytes(tensor) for tensor in made if tensor is not None]
    return outputs


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_the_gpu_gives_the_bits_of_the_cpu(threads, ranks):
    on_cpu = tokenferry.launch(server_steps, ranks, torch.device("cpu"), ranks, device="cpu", threads=True)
    for own, expected in zip(threads(ranks, server_steps, ranks), on_cpu, strict=True):
        for index, pair in enumerate(zip(own, expected, strict=True)):
            assert_same_bits(*pair, f"output {index}")
