"""NVFP4, MXFP8, swizzled scales and low-precision combines, bit for bit, on every way of moving rows."""

import itertools
import random

import pytest
import torch
from engine_calls import fails
from engine_cases import KIB, Case, run_engines, shared_by_ranks, upload
from test_engine_low_latency import assert_algorithm
from torch.nn.functional import pad

import format_reference as formats
import reference
from reference import as_bytes, assert_same_bits
from tokenferry import InvalidArgument, Mismatch, Routing

BASE = Case(tokens=(19, 3, 12), experts=7, top_k=3, hidden=2368, pattern="repeats")
STRIDED = BASE.but(layout="by_expert", expert_stride=57, max_tokens=19)
WAYS = (
    "default",
    "untagged",
    "general",
    "direct",
    "many_rounds",
    "staged",
    "some_bounced",
    "some_staged",
    "two_nodes",
    "two_nodes_in_rounds",
)
GLOBAL_SCALE = 37.5


@shared_by_ranks
def cast_of(case, rank, cast):
    x = case.activations(rank)
    return formats.cast_to_nvfp4(x, GLOBAL_SCALE) if cast == "nvfp4" else formats.cast_to_mxfp8(x)


def finish(engine, result):
    if result.receive is not None:
        result.receive()
    engine.synchronize()
    return result


def check_dispatch(engine, case, cast, by_caller=False, memory="dense", **options):
    made = [cast_of(case, rank, cast) for rank in range(case.ranks)]
    rows = [as_bytes(own) for own, _ in made]
    scales = [pad(as_bytes(own), (0, -own.shape[1] % 4)) for _, own in made]
    if by_caller:
        x, options["scales"] = rows[engine.rank], upload(scales[engine.rank], engine, memory)
    else:
        x, options["cast"] = case.activations(engine.rank), cast
        if cast == "nvfp4":
            options["global_scale"] = upload(torch.tensor([GLOBAL_SCALE, -1.0]), engine)
    routing = case.routing(engine.rank, engine.device)
    got = finish(engine, engine.dispatch(upload(x, engine, memory), routing, **options))
    assert by_caller or (got.x.dtype, got.scales.dtype) == tuple(own.dtype for own in made[0])

    expected = case.placement.receivers[engine.rank]
    got_scales = as_bytes(got.scales)
    if options.get("swizzled_scales"):
        assert got.scales.is_contiguous()
        assert got.scales.shape[:-1] == (*got.x.shape[:-2], -(-got.x.shape[-2] // 128) * 128)
        got_scales = formats.unswizzle(got.scales)
        if options.get("zero_padding") or options.get("zero_tail"):
            end = got.x.shape[-2] - (0 if options.get("zero_tail") else len(expected.tail))
            assert not got_scales[..., end : end + -end % 128, :].any(), "the rest of a tile is not zero"
        got_scales = got_scales[..., : got.x.shape[-2], :]
    for name, actual, sent in (("x", as_bytes(got.x), rows), ("scales", got_scales, scales)):
        flat = actual.flatten(0, -2)
        assert_same_bits(
            flat[expected.real_rows], expected.gather(sent), f"{name} of {cast} {options.keys()}"
        )
        if options.get("zero_padding"):
            assert not flat[expected.padding].any()
    return got.plan


@shared_by_ranks
def expert_outputs(case, rank, cast, given):
    """Return a rank's rows, their global scales if `given`, and what the rows are after the cast."""
    count = case.placement.receivers[rank].num_rows
    x = case.but(tokens=(count,) * case.ranks, seed=case.seed + 1).activations(rank).clamp(-900, 900)
    x[1::7] = 0
    if cast == "fp8":
        return x, None, formats.through_fp8(*reference.cast_to_fp8(x))
    scales = 2000 / x.float().abs().amax(1) if given else None
    return x, scales, formats.through_nvfp4(x, scales)


def check_combine(engine, case, cast, given=False, biases=0, memory="dense", order="column", **options):
    rank, by_expert = engine.rank, case.layout == "by_expert"
    token = torch.zeros(case.tokens[rank], 8, device=engine.device)
    mailbox = {name: options[name] for name in ("split", "mailbox") if name in options}
    sent = engine.dispatch(token, case.routing(rank, engine.device), origins=True, **mailbox)
    plan = finish(engine, sent).plan
    x, scales, _ = expert_outputs(case, rank, cast, given)
    weights = case.weights("combine", rank) if by_expert else None
    added = [
        case.addends("bias", index, case.tokens[rank], case.hidden, x.dtype) / 2**22
        for index in range(biases)
    ]
    got = engine.combine(
        upload(x, engine, memory),
        plan,
        cast=cast,
        global_scales=upload(scales, engine),
        weights=upload(weights, engine),
        bias=tuple(upload(bias, engine, memory) for bias in added),
        out=upload(torch.full((case.tokens[rank], case.hidden), torch.nan, dtype=x.dtype), engine, memory),
        order=order,
        **options,
    )
    rows = [expert_outputs(case, holder, cast, given)[2] for holder in range(case.ranks)]
    expected = reference.combine(
        case.placement, rank, rows, weights=weights, biases=added, order=order, partial_sums=False
    )
    assert_same_bits(finish(engine, got).x, expected.bfloat16(), f"sums of {cast} {options.keys()}")


def test_the_reference_gives_the_published_examples():
    block = pad(torch.tensor([[5, -1.5, 0.3125, 2.25, 0, -3, 1.25, -0.125]]), (0, 24)).bfloat16()
    rows, scales = formats.cast_to_nvfp4(block, 100.0)
    assert bytes(rows[0, :4].tolist() + as_bytes(scales)[0].tolist()).hex() == "c751e0836a00"
    rows, scales = formats.cast_to_mxfp8(block)
    assert (bytes(as_bytes(rows)[0, :8].tolist()).hex(), scales.item()) == ("7aec5a7100f46ad0", 121)
    swizzled = torch.zeros(2, 1024, 448, dtype=torch.uint8)
    swizzled.view(-1)[517257] = 1
    assert formats.unswizzle(swizzled).nonzero().tolist() == [[1, 200, 9]]


def test_casts_of_every_bf16_value(threads):
    """Each value among its neighbours, among strangers, and under a larger one, which makes ties."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    shuffled = every[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    small = every[(every.abs() <= 6) & (every.abs() > 2**-12)][:3600].view(-1, 15)
    led = [pad(small * scale, (1, 0), value=6 * scale).flatten() for scale in (1, 1.25, 448 / 6, 2**-120)]
    x = torch.cat([every, shuffled, *led, torch.zeros(1024, dtype=torch.bfloat16)]).view(-1, 256)

    def run(engine):
        routing = Routing(torch.zeros(len(x), 1, dtype=torch.int64, device=engine.device), 1)
        casts = [("mxfp8", None), *(("nvfp4", g) for g in (None, 100.0, 0.37, 2.0**100, 1e-30))]
        for cast, g in casts:
            scale = None if g is None else torch.tensor(g, device=engine.device)
            got = finish(engine, engine.dispatch(upload(x, engine), routing, cast=cast, global_scale=scale))
            rows, scales = formats.cast_to_mxfp8(x) if cast == "mxfp8" else formats.cast_to_nvfp4(x, g or 1.0)
            assert_same_bits(as_bytes(got.scales), as_bytes(scales), f"scales of {cast} under {g}")
            assert_same_bits(as_bytes(got.x), as_bytes(rows), f"x of {cast} under {g}")
        for cast in ("fp8", "fp8_pow2", "fp8_ue8m0"):
            got = finish(engine, engine.dispatch(upload(x, engine), routing, cast=cast))
            rows, scales = formats.cast_to_fp8(x, cast)
            if cast == "fp8_ue8m0":
                scales = pad(scales.view(torch.int32) >> 23, (0, 2)).to(torch.uint8)
            assert_same_bits(as_bytes(got.scales), as_bytes(scales), f"scales of {cast}")
            assert_same_bits(as_bytes(got.x), rows, f"x of {cast}")

    run_engines(threads, 1, run)


@pytest.mark.parametrize("way", ["default", "untagged", "general", "staged", "two_nodes"])
def test_no_cast_makes_a_number_of_nan_or_infinity(threads, way):
    """Row i has one of them, at each place of a block in turn, among ordinary values or zeros."""
    tokens = torch.arange(96)
    channels = tokens * 33 % 2176
    clean = torch.randn(96, 2176, generator=torch.Generator().manual_seed(0)).bfloat16()
    clean[::5] = 0
    x = clean.clone()
    x[tokens, channels] = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=x.dtype).repeat(32)

    def run(engine):
        ids = torch.full((96, 1), 1 - engine.rank, device=engine.device)
        routing = Routing(ids, 2, layout="by_expert", capacity=96)
        for cast in ("fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4"):
            got = finish(engine, engine.dispatch(upload(x, engine), routing, cast=cast))
            if cast != "nvfp4":
                assert got.x.cpu().float()[tokens, channels].isnan().all(), cast
            if cast in ("mxfp8", "nvfp4"):
                block, nan = (32, 255) if cast == "mxfp8" else (16, 127)
                marked = (as_bytes(got.scales) == nan).nonzero()
                assert torch.equal(marked, torch.stack([tokens, channels // block], 1)), cast
        by_caller = (2688 / rows.float().abs().amax(1) for rows in (x, clean))
        for cast, g in (("fp8", None), ("nvfp4", None), *(("nvfp4", g) for g in by_caller)):
            sums = engine.combine(upload(x, engine), got.plan, cast=cast, global_scales=upload(g, engine))
            sums = finish(engine, sums).x.cpu()
            assert sums[tokens, channels].isnan().all(), cast
            if cast == "nvfp4":
                assert torch.equal(sums.isnan(), formats.through_nvfp4(x, g).isnan())

    run_engines(threads, 2, run, way)


@pytest.mark.parametrize("way", ["default", "general", "staged", "two_nodes", "arranged"])
def test_padding_fills_the_last_tile_of_swizzled_scales(threads, way):
    few = Case(tokens=(3, 2), experts=3, top_k=2, hidden=192)
    grouped = few.but(layout="by_expert", alignment=4)
    roomy = (few.but(capacity=200), grouped.but(capacity=200))
    strided = few.but(layout="by_expert", expert_stride=130, max_tokens=3)

    def run(engine):
        for case in (few, grouped, *roomy, strided):
            check_dispatch(engine, case, "nvfp4", swizzled_scales=True, zero_padding=True)
        for case in roomy:
            check_dispatch(engine, case, "mxfp8", by_caller=True, swizzled_scales=True, zero_tail=True)
        check_dispatch(engine, strided, "mxfp8", swizzled_scales=True, zero_padding=True, split=True)

    if way == "arranged":
        run_engines(threads, 2, run, tuning={"scattered_scales_bytes": 0})
    else:
        run_engines(threads, 2, run, way)


@pytest.mark.parametrize("way", [*WAYS, "tagged", "small_staging"])
def test_dispatch_formats(threads, way):
    def run(engine):
        cases = (BASE, BASE.but(layout="by_expert", alignment=4, capacity=130), STRIDED)
        for index, (case, cast) in enumerate(itertools.product(cases, ("nvfp4", "mxfp8"))):
            check_dispatch(engine, case, cast, swizzled_scales=index % 3 != 0, zero_padding=index == 2)
            check_dispatch(engine, case, cast, by_caller=True, swizzled_scales=index % 3 == 0)
        check_dispatch(engine, STRIDED, "nvfp4", split=True, swizzled_scales=True)
        check_dispatch(engine, STRIDED, "mxfp8", split=True, memory="odd")
        check_dispatch(engine, STRIDED, "nvfp4", by_caller=True, split=True, memory="odd")

    run_engines(threads, BASE.ranks, run, way)


@pytest.mark.parametrize("way", ["tagged", "untagged"])
@pytest.mark.parametrize("split", [False, True])
def test_small_casts_take_the_low_latency_algorithm(threads, way, split):
    def run(engine):
        for hidden, cast in itertools.product((32, 2048, 2880, 7168), ("nvfp4", "mxfp8")):
            few = Case(tokens=(7, 0, 2), experts=7, top_k=3, hidden=hidden, max_tokens=7)
            for case in (few.but(capacity=20), few.but(layout="by_expert", expert_stride=21)):
                plan = check_dispatch(engine, case, cast, split=split, swizzled_scales=hidden > 2048)
                assert_algorithm(engine, plan, True)
        x, scale = upload(case.activations(engine.rank), engine), torch.tensor(1.0 + engine.rank // 2)
        options = {"cast": "nvfp4", "global_scale": upload(scale, engine), "split": split}
        with fails(engine, Mismatch, "global_scale"):
            finish(engine, engine.dispatch(x, case.routing(engine.rank, engine.device), **options))

    run_engines(threads, 3, run, way)


@pytest.mark.parametrize("way", WAYS)
def test_combine_formats(threads, way):
    def run(engine):
        check_combine(engine, BASE, "fp8", biases=1, order="rank")
        check_combine(engine, BASE.but(layout="by_expert"), "nvfp4", biases=2, memory="odd")
        check_combine(engine, STRIDED, "nvfp4", given=True, memory="arena")
        check_combine(engine, STRIDED, "fp8", memory="odd")
        check_combine(engine, STRIDED, "nvfp4", split=True)
        check_combine(engine, STRIDED, "fp8", mailbox=True, order="rank")

    run_engines(threads, BASE.ranks, run, way)


@pytest.mark.parametrize(
    ("ranks", "way"),
    [
        (1, "default"),
        (1, "staged"),
        (2, "default"),
        (4, "many_rounds"),
        (4, "two_nodes"),
        (3, "two_nodes_in_rounds"),
    ],
)
def test_random_formats(threads, ranks, way):
    def run(engine):
        draw = random.Random(f"{ranks} {way}")
        for seed in range(5):
            tokens = tuple(draw.choice((0, 1, 9, 45)) for _ in range(ranks))
            shape = Case(
                tokens, 11, draw.choice((1, 4, 10)), draw.choice((32, 96, 1056)), pattern="sparse", seed=seed
            )
            case = draw.choice(shape.in_every_layout())
            flags = {name: draw.random() < 0.5 for name in ("by_caller", "swizzled_scales", "zero_padding")}
            check_dispatch(engine, case, draw.choice(("nvfp4", "mxfp8")), **flags)
            narrower = case.but(hidden=case.hidden - 16)
            check_combine(
                engine, narrower, draw.choice(("fp8", "nvfp4")), draw.random() < 0.5, draw.randrange(3)
            )

    run_engines(threads, ranks, run, way)


@pytest.mark.parametrize(
    ("small_batch_bytes", "scattered_bytes"), [(0, 0), (4096 * KIB, 0), (4096 * KIB, 300 * KIB)]
)
def test_scales_that_the_receiver_arranges(threads, small_batch_bytes, scattered_bytes):
    """More than a tile of rows for each expert. Rank 1 has no tokens, so its scales come to their places.
    With 300 KiB, only the low-latency algorithm arranges them."""
    wide = Case(tokens=(150, 0, 120), experts=3, top_k=2, hidden=1984, pattern="skewed")

    def run(engine):
        for case in wide.in_every_layout():
            check_dispatch(engine, case, "nvfp4", swizzled_scales=True, zero_padding=case.alignment > 1)
            x, routing = (
                upload(case.activations(engine.rank), engine),
                case.routing(engine.rank, engine.device),
            )
            got = finish(engine, engine.dispatch(x, routing, cast="fp8", column_major_scales=True))
            expected = case.placement.receivers[engine.rank]
            sent = [wide.cast(rank, "fp8")[1] for rank in range(case.ranks)]
            assert_same_bits(got.scales.cpu().flatten(0, -2)[expected.real_rows], expected.gather(sent))

    run_engines(
        threads,
        3,
        run,
        tuning={"scattered_scales_bytes": scattered_bytes, "small_batch_bytes": small_batch_bytes},
    )


def test_a_cast_combine_moves_only_its_own_bytes_and_keeps_what_is_not_finite(threads):
    def run(engine):
        ids = torch.full((4, 1), 1 - engine.rank, device=engine.device)
        x = torch.ones(4, 7168, dtype=torch.bfloat16)
        x[1, 5], x[2, 100:200] = torch.inf, torch.nan
        plan = engine.plan(Routing(ids, 2, layout="by_expert"))
        for cast, row_bytes in (("fp8", 7392), ("nvfp4", 4048)):
            crossed = torch.zeros(1, dtype=torch.int64, device=engine.device)
            sums = finish(
                engine, engine.combine(upload(x, engine), plan, cast=cast, crossed_bytes=crossed)
            ).x.cpu()
            assert crossed.item() == 4 * row_bytes
            assert sums.isfinite().all(1).tolist() == [True, False, False, True]
            assert (sums[[0, 3]] == 1).all()

    run_engines(threads, 2, run)


@pytest.mark.parametrize("way", ["default", "two_nodes"])
def test_bad_formats_are_refused(threads, way):
    def run(engine):
        def zeros(*shape, dtype=torch.bfloat16):
            return torch.zeros(shape, dtype=dtype, device=engine.device)

        routing = Routing(torch.arange(2, device=engine.device)[:, None], 2, layout="by_expert", capacity=2)
        x, one, u8 = zeros(2, 64), zeros(1, dtype=torch.float32), torch.uint8
        for rows, options, *mentions in (
            (zeros(2, 48), {"cast": "mxfp8"}, 48, 32),
            (zeros(2, 24), {"cast": "nvfp4"}, 24, 16),
            (x.float(), {"cast": "nvfp4"}, "float32", "bfloat16"),
            (x, {"cast": "nvfp4", "column_major_scales": True}, "column_major_scales"),
            (x, {"cast": "fp8", "global_scale": one}, "global_scale", "nvfp4"),
            (x, {"cast": "nvfp4", "global_scale": one.double()}, "global_scale", "float64"),
            (x, {"cast": "nvfp4", "global_scale": one[:0]}, "global_scale"),
            (x, {"cast": "nvfp4", "out": zeros(2, 64, dtype=u8)}, "out", 32),
            (x, {"cast": "fp8", "swizzled_scales": True}, "swizzled_scales"),
            (x, {"swizzled_scales": True}, "swizzled_scales"),
            (x, {"scales": zeros(2, 6, dtype=u8), "swizzled_scales": True}, 6, 4),
            (x, {"scales": zeros(2, 5, dtype=u8)[:, 1:], "swizzled_scales": True}, "scales", 4),
        ):
            with fails(engine, InvalidArgument, *mentions):
                engine.dispatch(rows, routing, **options)
        plan = engine.plan(routing)
        for rows, options, *mentions in (
            (x, {"cast": "mxfp8"}, "cast", "nvfp4"),
            (x.half(), {"cast": "fp8"}, "float16"),
            (zeros(2, 24), {"cast": "fp8"}, 24, 16),
            (x, {"cast": "fp8", "global_scales": one}, "global_scales"),
            (x, {"cast": "nvfp4", "global_scales": one}, "global_scales", 2),
            (x, {"cast": "nvfp4", "node_sums": True}, "node_sums"),
            (zeros(2, 32768), {"cast": "fp8"}, "staging_bytes"),
        ):
            with fails(engine, InvalidArgument, *mentions):
                engine.combine(rows, plan, **options)
        with fails(engine, Mismatch, "cast", "mxfp8", "nvfp4"):
            engine.dispatch(x, routing, cast=("mxfp8", "nvfp4")[engine.rank])
        with fails(engine, Mismatch, "cast", "none", "fp8"):
            engine.combine(x, plan, cast=(None, "fp8")[engine.rank])

    run_engines(threads, 2, run, way, staging_bytes=64 * KIB)
