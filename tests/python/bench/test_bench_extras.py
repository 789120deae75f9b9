"""`tokenferry bench --api extras`."""

import json

import pytest

from deep_ep import ElasticBuffer
from tokenferry._tools.bench.extras import ExtrasJob, format_extras, run_extras
from tokenferry._tools.bench.ranks import run_on_ranks
from tokenferry.cli import main

EXTRAS = ("bench", "--api", "extras")


@pytest.mark.parametrize("nodes", [1, 2], ids=["one_node", "two_nodes"])
def test_every_operation_is_checked_and_timed(device, capfd, monkeypatch, nodes):
    monkeypatch.setenv("TOKENFERRY_RANKS_PER_NODE", str(2 // nodes))
    assert main([*EXTRAS, "--device", device.type, "--ranks", "2", "--tokens", "300", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["verified"] is True
    copies = {"pipeline": 2, "engram": 1} | ({"all_gather": 2} if nodes == 1 else {})
    assert {row["op"]: row["copies"] for row in report["results"]} == copies
    for row in report["results"]:
        assert row["bytes"] == 300 * 4096
        assert row["ceiling_share"] == pytest.approx(row["baseline_us"] / row["us"])
    assert format_extras(report).count("%") == len(copies)


@pytest.mark.cpu
def test_a_call_that_delivers_nothing_is_caught(device, monkeypatch):
    receive = ElasticBuffer.pp_recv
    monkeypatch.setattr(ElasticBuffer, "pp_recv", lambda self, t, rank: receive(self, t.clone(), rank))
    report = run_on_ranks(run_extras, 2, "cpu", True, ExtrasJob("cpu", [4], 64))
    assert [row["op"] for row in report["results"]] == ["all_gather", "engram"]
    assert not report["verified"] and "pipeline" in report["errors"][0] and "differs" in report["errors"][0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--top-k", "2"), "--top-k has no meaning"),
        (("--tokens", "9999999999"), "GiB"),
        (("--hidden", "524289"), "524288"),
    ],
)
def test_bad_options(capfd, options, words):
    assert main([*EXTRAS, "--device", "cpu", *options]) == 2
    assert words in capfd.readouterr().err
