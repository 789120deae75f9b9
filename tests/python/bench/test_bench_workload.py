"""The routing that the benchmark makes, and the bytes that it counts."""

import numpy as np
import pytest

from tokenferry import InvalidArgument
from tokenferry._tools.bench.job import make_job
from tokenferry._tools.bench.workload import Case, Workload, draw_routing


def test_bytes_of_a_worked_example():
    # Rank 0 holds experts 0 to 2 and rank 1 holds 3 and 4. Two tokens cross, one with two choices.
    ids = np.array([[0, 1], [3, 4], [2, 3], [-1, 4]])
    workload = Workload(2, 128, 5, ids, np.ones(ids.shape, np.float32), "")
    assert workload.traffic.tolist() == [[1, 1], [1, 2]]
    assert workload.expert_load.tolist() == [1, 1, 1, 2, 2]
    assert workload.min_crossed_bytes(Case("by_token", "dispatch", "fp8")) == 2 * 132

    def rows(case, crossed_rows):
        return workload.moved_bytes(case, crossed_rows * 256, casts=False) / 256

    assert rows(Case("by_token", "dispatch"), 2) == 4 + 5
    assert rows(Case("by_token", "combine", input="ordinary"), 2) == 4 + 5 + 2 * 2
    assert rows(Case("by_expert", "dispatch"), 2) == 4 + 7 + 1
    assert rows(Case("by_expert", "dispatch"), 3) == 4 + 7
    assert rows(Case("by_expert", "combine", input="arena"), 2) == 4 + 7 + 2
    assert rows(Case("by_expert", "combine", input="ordinary"), 3) == 4 + 7 + 2 * 3


@pytest.mark.parametrize(
    ("load", "chances"),
    [
        (None, [0.4] * 5),
        ([4, 3, 0, 2, 1], [0.8, 0.6, 0, 0.4, 0.2]),
        ([1000, 2, 0, 1, 1], [1, 0.5, 0, 0.25, 0.25]),
        ([5, 0, 0, 1, 0], [1, 0, 0, 1, 0]),
    ],
)
def test_drawn_routing_follows_the_load(load, chances):
    ids, weights = draw_routing(10_000, 5, 2, None if load is None else np.array(load, float))
    assert (ids[:, 0] != ids[:, 1]).all()
    assert np.bincount(ids.ravel(), minlength=5) / len(ids) == pytest.approx(chances, abs=0.02)
    assert weights.sum(1) == pytest.approx(1, abs=1e-6)


def test_cpu_defaults():
    (workload,) = make_job("cpu", 2).workloads
    assert (workload.tokens, workload.hidden, workload.experts, workload.top_k) == (1024, 2048, 64, 6)


def test_recorded_tokens_are_split_cut_or_tiled(tmp_path):
    file = tmp_path / "routing.csv"
    file.write_text("e0\n0\n1\n2\n3\n4\n5\n")
    (split,) = make_job("cpu", 2, routing=str(file)).workloads
    assert (split.tokens, split.experts, split.top_k) == (3, 6, 1)
    assert split.origin == "recorded, routing.csv, all 6 tokens"
    cut, tiled = make_job("cpu", 2, routing=str(file), tokens=[2, 4], experts=8).workloads
    assert (cut.ids.ravel().tolist(), cut.experts) == ([0, 1, 2, 3], 8)
    assert cut.origin.endswith("the first 4 of 6 tokens")
    assert tiled.ids.ravel().tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
    assert tiled.origin.endswith("its 6 tokens tiled to 8")
    with pytest.raises(InvalidArgument, match=r"--experts is 5, but .* names expert 5"):
        make_job("cpu", 2, routing=str(file), experts=5)
    with pytest.raises(InvalidArgument, match=r"--top-k is 2, but .* has 1 choices"):
        make_job("cpu", 2, routing=str(file), top_k=2)


def test_counts_give_synthetic_routing(tmp_path):
    file = tmp_path / "counts.csv"
    file.write_text("expert,count\n0,5\n1,0\n2,5\n3,5\n")
    (workload,) = make_job("cpu", 2, routing=str(file), top_k=2, tokens=[50]).workloads
    assert workload.origin.startswith("synthetic")
    assert set(workload.ids.ravel()) == {0, 2, 3}
    with pytest.raises(InvalidArgument, match="--top-k is 4, but only 3 experts have a count"):
        make_job("cpu", 2, routing=str(file), top_k=4)
