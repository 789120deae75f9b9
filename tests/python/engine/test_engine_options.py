"""Each option of `Engine.plan`, `dispatch` and `combine`, one at a time."""

import itertools

import pytest
import torch
from engine_calls import Combine, Dispatch, check_plan, combine, dispatch, round_trip
from engine_cases import MAIN_WAYS, Case, run_engines, upload

import reference
from reference import assert_same_bits

BASE = Case(tokens=(19, 7, 12), experts=11, top_k=4, hidden=128, pattern="repeats")
BY_EXPERT = BASE.but(layout="by_expert", alignment=4)
LAYOUTS = BASE.in_every_layout()


@pytest.fixture(params=MAIN_WAYS)
def on_ranks(request, threads):
    return lambda fn: run_engines(threads, BASE.ranks, fn, request.param)


def test_plans_alone_and_their_routes(threads):
    def run(engine):
        for case, dtype, asynchronous in itertools.product(LAYOUTS, (torch.int32, torch.bool), (False, True)):
            case = case.but(routing_dtype=dtype)
            plan = engine.plan(case.routing(engine.rank, engine.device), asynchronous=asynchronous)
            engine.synchronize()
            check_plan(plan, case, engine.rank)
            receivers = case.placement.receivers
            assert plan._field("token_bases").tolist() == [to.rank_offsets[engine.rank] for to in receivers]
            assert plan._field("choice_experts").tolist() == case.ids[engine.rank].tolist()
            ranks = plan._field("choice_ranks").cpu()
            for rank, _, choice in case.placement.delivered(engine.rank):
                assert ranks[choice.token, choice.column] == rank
            counts = torch.tensor(receivers[engine.rank].counts_by_source)
            ranges = (counts.cumsum(1) - counts << 32) + counts
            assert plan._field("source_ranges").tolist() == ranges.flatten().tolist()

    run_engines(threads, BASE.ranks, run)


def test_a_plan_does_not_follow_later_changes_to_the_routing(on_ranks):
    def run(engine):
        for case in LAYOUTS:
            routing = case.routing(engine.rank, engine.device)
            routing.experts = routing.experts.clone()
            plan = engine.plan(routing)
            routing.experts.copy_(torch.zeros_like(case.routed[engine.rank]))
            dispatch(engine, case, plan, weights=True)
            combine(engine, case, plan, values=True)

    on_ranks(run)


@pytest.mark.parametrize("memory", ["strided", "transposed", "odd"])
def test_routing_and_weights_of_any_strides(threads, memory):
    def run(engine):
        for case in (BY_EXPERT, BASE.but(routing_dtype=torch.bool), BASE.but(routing_dtype=torch.int32)):
            send = Dispatch(engine, case, weights=True, memory=memory)
            send.routing.experts = upload(case.routed[engine.rank], engine, memory)
            send.inputs["weights"] = upload(send.inputs["weights"].cpu(), engine, memory)
            plan = send.start().finish().plan
            back = Combine(engine, case, weights=case is BY_EXPERT, biases=1, values=True, memory=memory)
            for name in ("weights", "bias", "values"):
                if back.inputs[name] is not None and back.inputs[name].dim() == 2:
                    back.inputs[name] = upload(back.inputs[name].cpu(), engine, memory)
            back.start(plan).finish()

    run_engines(threads, BASE.ranks, run)


def test_alignment_and_zero_fill(on_ranks):
    def run(engine):
        for alignment, capacity in itertools.product((1, 3, 128), (None, 600)):
            case = BY_EXPERT.but(alignment=alignment, capacity=capacity)
            scales = (3, torch.float32, "dense")
            dispatch(engine, case, scales=scales, weights=True, aux_weights=True, zero_padding=True)
            dispatch(engine, case, cast="fp8", column_major_scales=True, zero_padding=True, zero_tail=True)
        dispatch(engine, LAYOUTS[2], scales=scales, weights=True, zero_tail=True)
        dispatch(engine, LAYOUTS[4], scales=scales, weights=True, zero_padding=True)

    on_ranks(run)


def test_rows_beyond_the_capacity_are_dropped(on_ranks):
    def run(engine):
        for rows in (0, 1, 5, 13, 22):
            for case in (BASE.but(capacity=rows), BY_EXPERT.but(capacity=rows)):
                assert case.placement.receivers[0].overflow
                plan = round_trip(engine, case, out="arena_strided")
                combine(engine, case, plan, order="column", partial_sums=False, biases=1)
        for stride in (1, 9):
            round_trip(engine, BASE.but(layout="by_expert", expert_stride=stride))

    on_ranks(run)


def test_rows_of_any_dtype(on_ranks):
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.float8_e5m2, torch.float8_e4m3fn, torch.float16]
    dtypes += [torch.int32, torch.float64, torch.int64, torch.complex64, torch.complex128]

    def run(engine):
        for dtype, scale_dtype in zip(dtypes, reversed(dtypes), strict=True):
            dispatch(engine, BY_EXPERT.but(dtype=dtype, hidden=33), scales=(3, scale_dtype, "transposed"))

    on_ranks(run)


@pytest.mark.parametrize("cast", ["fp8", "fp8_pow2", "fp8_ue8m0"])
def test_casts(on_ranks, cast):
    def run(engine):
        for index, case in enumerate(LAYOUTS):
            dispatch(engine, case.but(hidden=1024), cast=cast, column_major_scales=index % 2 == 0)
        for hidden in (128, 7168, 2880, 7):
            dispatch(engine, BY_EXPERT.but(hidden=hidden), cast=cast)

    on_ranks(run)


def test_outputs_go_where_the_caller_says(on_ranks):
    def run(engine):
        for case, out in itertools.product(LAYOUTS, ("dense", "arena", "arena_odd")):
            round_trip(engine, case, out="strided" if out == "dense" else out)
        assert not engine.in_arena(dispatch(engine, BY_EXPERT, arena_outputs=False).x)

    on_ranks(run)


def test_sources_and_origins(on_ranks):
    def run(engine):
        for case in LAYOUTS:
            plan = dispatch(
                engine, case.but(max_tokens=19), sources=True, source_stride=19, origins=True
            ).plan
            dispatch(engine, case.but(max_tokens=19), plan, sources=True, source_stride=1000)

    on_ranks(run)


def test_a_by_expert_plan_serves_by_token_transfers(on_ranks):
    def run(engine):
        for case in (BY_EXPERT, BY_EXPERT.but(capacity=200), BY_EXPERT.but(capacity=200, max_tokens=20)):
            plan = dispatch(engine, case).plan
            dispatch(engine, case, plan, layout="by_token", weights=True, sources=True)
            for memory in ("strided", "arena"):
                dispatch(engine, case, plan, layout="by_token", scatter_out=memory)
            combine(engine, case, plan, layout="by_token", values=True, order="column")

    on_ranks(run)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_sum_order(on_ranks, dtype):
    def run(engine):
        for case in (BASE, BY_EXPERT, LAYOUTS[4]):
            plan = engine.plan(case.routing(engine.rank, engine.device))
            choices = itertools.product(("rank", "column"), (True, False), {False, case is not BASE})
            for index, (order, partial_sums, weights) in enumerate(choices):
                options = {
                    "order": order,
                    "partial_sums": partial_sums,
                    "weights": weights,
                    "biases": index % 3,
                }
                combine(engine, case, plan, dtype=dtype, memory="arena", **options)

    on_ranks(run)


def test_the_test_data_tells_sum_orders_apart():
    rows = [BASE.addends("y", rank, 200, 128, torch.bfloat16) for rank in range(BASE.ranks)]
    sums = [
        reference.combine(BY_EXPERT.placement, 0, rows, order=order, partial_sums=partial_sums)
        for order, partial_sums in itertools.product(("rank", "column"), (True, False))
    ]
    assert not any(torch.equal(one, other) for one, other in itertools.combinations(sums, 2))


def test_summed_values_and_inactive_columns(on_ranks):
    def run(engine):
        plan = engine.plan(BASE.routing(engine.rank, engine.device))
        for width in (1, 4, 37):
            combine(engine, BASE, plan, sum_values=width)
        for case in (BY_EXPERT, LAYOUTS[4]):
            plan = engine.plan(case.routing(engine.rank, engine.device))
            combine(engine, case, plan, active=True, weights=True, order="column", partial_sums=False)

    on_ranks(run)


def test_many_plans_stay_usable(on_ranks):
    cases = [LAYOUTS[seed % 5].but(seed=seed, hidden=16) for seed in range(20)]

    def run(engine):
        plans = [engine.plan(case.routing(engine.rank, engine.device)) for case in cases]
        for index in (7, 19, 0, 3, 11, 0):
            combine(engine, cases[index], plans[index], values=True)
            dispatch(engine, cases[index].but(dtype=torch.float32, hidden=5), plans[index], weights=True)

    on_ranks(run)


def test_counts_are_added_by_calls_that_plan(on_ranks):
    def run(engine):
        counts = torch.tensor(BY_EXPERT.placement.receivers[engine.rank].expert_counts, dtype=torch.int32)
        total = upload(torch.full_like(counts, 5), engine)
        plan = engine.plan(BASE.routing(engine.rank, engine.device), add_counts=total)
        dispatch(engine, BASE, plan)
        dispatch(engine, BY_EXPERT, add_counts=total)
        dispatch(engine, LAYOUTS[3], add_counts=total, mailbox=True)
        assert_same_bits(total, 5 + 3 * counts)

    on_ranks(run)


@pytest.mark.parametrize("way", ["two_stage", "many_rounds", "staged_two_stage", "some_staged"])
@pytest.mark.parametrize("case", [BASE, BY_EXPERT, LAYOUTS[3]], ids=["by_token", "by_expert", "capacity"])
def test_a_token_crosses_to_each_rank_once(threads, case, way):
    def run(engine):
        counters = [upload(torch.tensor([1000]), engine) for _ in range(3)]
        plan = dispatch(engine, case, scales=(2, torch.float32, "dense"), crossed_bytes=counters[0]).plan
        dispatch(engine, case, plan, cast="fp8", crossed_bytes=counters[1])
        combine(engine, case, plan, memory="arena", weights=case is not BASE, crossed_bytes=counters[2])
        return [counter.item() - 1000 for counter in counters]

    crossed = torch.tensor(run_engines(threads, case.ranks, run, way)).sum(0)
    row_bytes = [2 * case.hidden + 8, case.hidden + 4, 2 * case.hidden]
    assert crossed.tolist() == [case.placement.crossing_tokens() * size for size in row_bytes]


@pytest.mark.parametrize("bounced", [0, 1, 2, 3])
def test_the_rows_in_use_decide_whether_a_rank_bounces_its_input(threads, bounced):
    case = BASE.but(layout="by_expert", capacity=1000)
    used = [sum(to.expert_counts) for to in case.placement.receivers]
    room = [min(used) - 1, *sorted(used)][bounced]
    assert sum(rows <= room for rows in used) == bounced

    def run(engine):
        crossed = upload(torch.tensor([0]), engine)
        combine(engine, case, dispatch(engine, case).plan, crossed_bytes=crossed)
        return crossed.item()

    # Every choice is read from a bounce buffer, and one sum per token comes through the staging ring.
    expected = 0
    for rank, to in enumerate(case.placement.receivers):
        choices = sum(sum(counts) - counts[rank] for counts in to.counts_by_source)
        expected += choices if used[rank] <= room else sum(source != rank for source, _ in to.tokens)
    tuning = {"bounce_bytes": room * 2 * case.hidden}
    crossed = run_engines(threads, case.ranks, run, arena_bytes=0, tuning=tuning)
    assert sum(crossed) == expected * 2 * case.hidden


def test_count_routing_is_local(threads):
    cases = [BASE, BASE.but(routing_dtype=torch.int32), BASE.but(tokens=(0,) * 3)]
    cases.append(BASE.but(tokens=(3000, 1, 1), experts=8192, top_k=33))

    def run(engine):
        for case in cases if engine.rank == 0 else ():
            counted = engine.count_routing(upload(case.routed[0], engine), case.experts)
            expected = reference.count_routing(case.ids[0], case.experts, engine.size)
            for actual, wanted in zip(counted, expected, strict=True):
                assert_same_bits(actual, wanted)
        round_trip(engine, BASE)

    run_engines(threads, BASE.ranks, run)


def test_each_call_and_rank_may_have_its_own_sm_budget(on_ranks):
    def run(engine):
        for sms in (1, 2, 5, 1000):
            round_trip(engine, BY_EXPERT, sms=sms + engine.rank)

    on_ranks(run)
