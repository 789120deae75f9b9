"""The benchmark on thread ranks: it passes right results, catches wrong ones and survives failures."""

import numpy as np
import pytest

from tokenferry._engine import Engine
from tokenferry._tools.bench import steps, timing
from tokenferry._tools.bench.job import Job, make_job
from tokenferry._tools.bench.paths import Settings
from tokenferry._tools.bench.ranks import run_on_ranks
from tokenferry._tools.bench.run import run_benchmark
from tokenferry._tools.bench.text import format_report
from tokenferry._tools.bench.workload import Workload

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_CALLS", 1)
    monkeypatch.setattr(steps, "_WEIGHTS_SHAPE", (4, 4))
    monkeypatch.setattr(timing, "_QUEUED_CALLS", 1)
    monkeypatch.setattr("tokenferry._tools.bench.run.copy_ceiling_gbps", lambda ranks: 10.0)


def bench(job):
    return run_on_ranks(run_benchmark, job.workloads[0].ranks, "cpu", True, job)


def small_job(**options):
    return make_job("cpu", 2, **{"tokens": [12], "hidden": 128, "experts": 8, "top_k": 3} | options)


def failed_rows(report):
    return {
        (row["layout"], row["op"], row["input"] or row["dtype"]) for row in report["results"] if row["error"]
    }


def steps_in(*layouts):
    return {(layout, "step", source) for layout in layouts for source in ("arena", "ordinary")}


@pytest.mark.parametrize("seed", range(4))
def test_any_shape_and_routing_verifies(seed):
    random = np.random.default_rng(seed)
    ranks, tokens, hidden = seed + 1, int(random.integers(1, 20)), int(random.integers(2, 300))
    experts, top_k = int(random.integers(4, 14)), int(random.integers(1, 4))
    # The upper experts get no token, and so the last rank may receive nothing.
    ids = random.random((ranks * tokens, max(top_k, experts // 2))).argsort()[:, :top_k]
    ids[1:][random.random(ids[1:].shape) < 0.3] = -1
    workload = Workload(ranks, hidden, experts, ids, random.random(ids.shape, np.float32), "random")
    report = bench(Job("cpu", "engine", [workload], Settings()))
    assert report["errors"] == []
    assert report["verified"]
    assert report["baseline"] == "direct copies"
    assert all(row["us"] > 0 and row["baseline_us"] > 0 for row in report["results"])


@pytest.mark.parametrize(("api", "rows"), [("elastic", 16), ("v1", 11), ("low-latency", 16)])
def test_deep_ep_apis_are_timed_beside_the_engine(api, rows):
    report = bench(small_job(api=api))
    assert report["errors"] == []
    assert len(report["results"]) == rows
    for row in report["results"]:
        assert row["engine_ratio"] == pytest.approx(row["us"] / row["engine_us"])
        assert row["crossed_bytes"] >= row["min_crossed_bytes"] > 0
    assert sum(row["mode"] == "hooked" for row in report["results"]) == (6 if api == "low-latency" else 0)
    assert "vs engine" in format_report(report)


@pytest.mark.parametrize(
    ("field", "layouts", "dtypes"),
    [
        ("x", ("by_token", "by_expert"), ("fp8", "bf16")),
        ("scales", ("by_token", "by_expert"), ("fp8",)),
        ("ids", ("by_token",), ("fp8", "bf16")),
        ("weights", ("by_token", "by_expert"), ("fp8", "bf16")),
    ],
)
def test_a_wrong_dispatch_on_one_rank_is_caught(monkeypatch, field, layouts, dtypes):
    dispatch = Engine.dispatch

    def swap_two_rows(self, *arguments, **options):
        got = dispatch(self, *arguments, **options)
        if self.rank == 1 and (tensor := getattr(got, field)) is not None:
            tensor[:4] = tensor[:4].float().roll(1, 0).to(tensor.dtype)
        return got

    monkeypatch.setattr(Engine, "dispatch", swap_two_rows)
    report = bench(small_job())
    assert not report["verified"]
    dispatches = {(layout, "dispatch", dtype) for layout in layouts for dtype in dtypes}
    assert failed_rows(report) == dispatches | steps_in(*layouts)
    assert all("rank 1: WrongResult" in error for error in report["errors"])


@pytest.mark.parametrize("api", ["engine", "low-latency"])
def test_a_step_moves_the_bytes_of_its_two_calls(api):
    report = bench(small_job(api=api, op=["dispatch", "combine", "step"], layout="by_expert"))
    assert (report["errors"], report["host_calls"], report["workloads"][0]["mlp_error"]) == ([], [], None)
    rows = {(row["op"], row["input"] or row["dtype"], row["mode"]): row for row in report["results"]}
    timed = [row for row in report["results"] if row["op"] == "step"]
    assert len(timed) == (4 if api == "engine" else 8)
    for step in timed:
        mode = None if step["mode"] in (None, "cold") else "hooked"
        calls = rows["dispatch", "fp8", mode], rows["combine", step["input"], mode]
        for field in ("crossed_bytes", "min_crossed_bytes", "moved_bytes", "floor_us"):
            assert step[field] == pytest.approx(sum(call[field] for call in calls))
        assert step["floor_us"] == pytest.approx(step["moved_bytes"] / 10e3)
        assert (step["layout"], step["baseline_us"]) == ("by_expert", None)


def test_swapped_microbatches_are_caught(monkeypatch):
    interleave = steps._interleave
    monkeypatch.setattr(steps, "_interleave", lambda *arguments: interleave(*arguments)[::-1])
    report = bench(small_job(api="low-latency", op=["step"]))
    assert [row["mode"] for row in report["results"] if row["error"]] == ["two_microbatches"] * 2


@pytest.mark.parametrize(("ceiling", "cache"), [(1e-6, "cache"), (1e6, None)])
def test_a_row_above_the_ceiling_names_the_cache(monkeypatch, ceiling, cache):
    monkeypatch.setattr("tokenferry._tools.bench.run.copy_ceiling_gbps", lambda ranks: ceiling)
    report = bench(small_job(op=["step"], layout="by_token"))
    assert [row["served_by"] for row in report["results"]] == [cache] * 4
    assert format_report(report).count("(cache)") == (5 if cache else 0)


def test_a_wrong_sum_fails_its_rows_and_the_mlp_check(monkeypatch):
    combine = Engine.combine

    def inflate_one_token(self, x, plan, **options):
        got = combine(self, x, plan, **options)
        if self.rank == 1 and plan.layout == "by_expert":
            got.x[5] *= 1.1
        return got

    monkeypatch.setattr(Engine, "combine", inflate_one_token)
    report = bench(small_job())
    combines = {("by_expert", "combine", "arena"), ("by_expert", "combine", "ordinary")}
    assert failed_rows(report) == combines | steps_in("by_expert")
    assert "token 5 is off the dense reference" in report["errors"][0]
    assert report["workloads"][0]["mlp_error"] is None


def test_a_call_that_raises_on_one_rank_costs_only_its_rows(monkeypatch):
    dispatch = Engine.dispatch

    def refuse_fp8(self, x, *arguments, **options):
        with self.collective():
            if self.rank == 1 and x.element_size() == 1:
                raise MemoryError("no room")
        return dispatch(self, x, *arguments, **options)

    monkeypatch.setattr(Engine, "dispatch", refuse_fp8)
    report = bench(small_job())
    dispatches = {("by_token", "dispatch", "fp8"), ("by_expert", "dispatch", "fp8")}
    assert failed_rows(report) == dispatches | steps_in("by_token", "by_expert")
    assert sum(row["us"] is not None for row in report["results"]) == 6
    text = format_report(report)
    assert "FAILED: 12 tokens, by_token dispatch fp8: rank 1: MemoryError: no room" in text
    assert "All results verified" not in text
