"""`tokenferry bench` and the sweep as people run them."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tokenferry.cli import main

BENCH = ("-m", "tokenferry", "bench", "--device", "cpu")
SHAPE = ("--hidden", "256", "--experts", "8", "--top-k", "2")
SWEEP = Path(__file__).resolve().parents[3] / "benchmarks" / "sweep.py"


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_json_report(device):
    done = python(*BENCH, *SHAPE, "--device", device.type, "--ranks", 2, "--tokens", 24, 1, "--json")
    report = json.loads(done.stdout)
    assert report["verified"] is True
    assert (report["device"], report["ranks"]) == (device.type, 2)
    method = {"cpu": ("eager", "Gloo", 4), "cuda": ("graphs", "direct copies", 0)}[device.type]
    assert (report["method"], report["baseline"], len(report["round_trips"])) == method
    assert report["ceiling_gbps"] > 0 and report["fixed_bytes"] > 0
    kinds = [
        ("dispatch", "fp8", None),
        ("dispatch", "bf16", None),
        ("combine", "bf16", "arena"),
        ("combine", "bf16", "ordinary"),
        *[("step", "fp8", "arena"), ("step", "fp8", "ordinary")] * 2,
    ]
    assert [
        tuple(row[key] for key in ("tokens", "layout", "op", "dtype", "input")) for row in report["results"]
    ] == [
        (tokens, layout, *kind)
        for tokens in (24, 1)
        for layout in ("by_token", "by_expert")
        for kind in kinds
    ]
    assert [row["mode"] for row in report["results"]] == ([None] * 6 + ["cold"] * 2) * 4
    for row in report["results"]:
        # On a GPU a cold time is the difference of two, so other programs there can make it anything.
        is_difference = device.type == "cuda" and row["mode"] == "cold"
        assert all(
            row[key] != 0 if is_difference else row[key] > 0 for key in ("us", "baseline_us", "ceiling_share")
        )
        assert row["in_arena"] == (row["input"] != "ordinary"), row
        assert row["crossed_bytes"] >= row["min_crossed_bytes"]
        assert row["layout"] == "by_expert" or row["crossed_bytes"] == row["min_crossed_bytes"]
    assert all(0 < workload["mlp_error"] < 0.02 for workload in report["workloads"])
    assert len(report["host_calls"]) == 8
    assert "] 0/" in done.stderr and not re.search(r"\d (us|GB/s)\b", done.stderr)


@pytest.mark.cpu
def test_text_report_and_plot_of_a_routing_file(tmp_path):
    pytest.importorskip("matplotlib")
    routing, plot = tmp_path / "routing.csv", tmp_path / "traffic.svg"
    routing.write_text("Layer;E0;E1\n0;0;1\n" + "".join(f"2;{i % 3};{3 + i % 4}\n" for i in range(10)))
    options = (
        "--routing",
        routing,
        "--layer",
        2,
        "--plot",
        plot,
        "--tokens",
        6,
        "--hidden",
        100,
        "--ranks",
        3,
    )
    text = python(*BENCH, *options).stdout
    for expected in (
        "3 ranks as processes",
        "top-2 of 7 experts",
        "recorded, routing.csv layer 2, its 10 tokens tiled to 18",
        "Expert MLPs match the dense reference",
        "by_expert  combine from ordinary",
        "by_token   step from arena, cold",
        "Round trip, by_token",
        "Fixed memory per rank",
        "All results verified.",
    ):
        assert expected in text
    assert re.search(r"\nSummary\n6 tokens: the fastest is the by_.* of 4 beat PyTorch\.\nAll .*\n$", text)
    assert "destination rank" in plot.read_text()


@pytest.mark.cpu
def test_torchrun_prints_one_report():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1")
    done = python(*torchrun, "--master-port", port, *BENCH, *SHAPE, "--tokens", 8, "--api", "v1", "--json")
    report = json.loads(done.stdout)
    assert (report["verified"], report["ranks"], report["api"]) == (True, 2, "v1")


@pytest.mark.cpu
def test_overlap_prints_both_slowdowns_for_each_layout():
    shape = ("--tokens", 16, "--hidden", 256, "--gemm-rows", 32, "--gemm-width", 32)
    output = python(SWEEP.with_name("overlap.py"), "--device", "cpu", "--ranks", 2, "--sms", 2, *shape).stdout
    rows = [line.split() for line in output.splitlines()[3:]]
    assert [row[:2] for row in rows] == [["2", "by_token"], ["2", "by_expert"]]
    assert all(float(row[column].removesuffix("x")) > 0 for row in rows for column in (4, 7))


@pytest.mark.cpu
def test_sweep_prints_a_line_per_point():
    common = ("--device", "cpu", "--ranks", 2, "--common", "hidden=256 experts=8 top_k=2")
    points = ("tokens=4,16 rows=by_token/fp8", "tokens=16 small_batch_bytes=0 staging_bytes=8M rows=ordinary")
    lines = python(SWEEP, *common, *points).stdout.splitlines()
    assert [line.split(" | ")[0].split()[3] for line in lines] == ["tokens=4", "tokens=16", "tokens=16"]
    assert [[word for word in line.split() if "/" in word] for line in lines] == [
        ["by_token/fp8"],
        ["by_token/fp8"],
        ["by_token/ordinary", "by_expert/ordinary"],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tokens 0", "--tokens: expected a whole number, 1 or more, not '0'"),
        ("--tokens 8,x", "not 'x'"),
        ("--ranks -2", "--ranks: expected a whole number"),
        ("--ranks 99999", "--ranks is 99999; the limit is"),
        ("--hidden 99999999", "--hidden is 99999999; the limit is"),
        ("--experts 4 --top-k 5", "--top-k is 5, but there are only 4 experts"),
        ("--tokens 99999999999", "GiB, but the device has"),
        ("--layer 1", "give --routing too"),
        ("--routing absent.csv", "cannot read absent.csv: No such file"),
        ("--plot absent/plot.png", "there is no folder absent"),
        ("--plot plot.txt", "must end in one of .png"),
        ("--api v2", "invalid choice"),
        ("--op layer", "invalid choice"),
        ("--api v1 --layout by_expert", "--layout is by_expert, which --api v1 does not have"),
        ("--api extras --op step", "--op has no meaning with --api extras"),
        ("--api v1 --sms 3", "needs an even number"),
        ("--api low-latency --sms 4", "whole share of the GPU"),
        ("--api elastic --experts 7", "not 7 over 2"),
        ("--api low-latency --hidden 100", "groups of 128 channels"),
        ("--device cuda", "use --device cpu"),
    ],
)
def test_bad_options(options, message, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["bench", "--device", "cpu", *options.split()]))
    printed = capsys.readouterr()
    assert printed.out == ""
    assert message in printed.err


def test_ranks_must_agree_with_torchrun(capsys, monkeypatch):
    for name, value in {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "4",
        "MASTER_ADDR": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    assert main(["bench", "--device", "cpu", "--ranks", "2"]) == 2
    assert "--ranks is 2, but torchrun started 4" in capsys.readouterr().err


@pytest.mark.cpu
def test_the_membership_benchmark_times_a_kill_and_a_join():
    table = python(SWEEP.with_name("membership.py"), "--device", "cpu", "--ranks", 2, "--rounds", 1).stdout
    rows = [line.split(" | ") for line in table.splitlines()[2:]]
    assert [row[2] for row in rows] == ["kill", "join", "healthy step"]
    assert all(float(row[3]) > 0 for row in rows[:2])


@pytest.mark.cpu
def test_the_table_and_plot_of_a_report(tmp_path):
    pytest.importorskip("matplotlib")

    def tabulate(report, *arguments):
        command = [sys.executable, SWEEP.with_name("report.py"), *arguments]
        return subprocess.run(command, input=json.dumps(report), capture_output=True, text=True, timeout=100)

    report = json.loads(python(*BENCH, *SHAPE, "--tokens", 8, 1, "--op", "step", "dispatch", "--json").stdout)
    for row in report["results"]:
        row.update(us=13.1, baseline_us=250.2, floor_us=6.5, ceiling_share=0.5)
    report["results"][1].update(ceiling_share=1.2)
    report["results"][2].update(floor_us=14.0)
    peer = tmp_path / "peer.jsonl"
    step = {"peer": "push", "tokens": 8, "layout": "by_token", "op": "step", "mode": None}
    times = [("arena", 15.0), ("ordinary", 12.0), ("ordinary", 19.0)]
    peer.write_text("".join(json.dumps(step | {"input": source, "us": us}) + "\n" for source, us in times))
    table = tabulate(report, tmp_path / "times.svg", "--peer", "Other", peer).stdout
    assert "| arena | Tokenferry | 13.1 | 13.1 (cache) |\n|  | Other, push |  | **12.0** |\n" in table
    assert "| ordinary, cold | Tokenferry | 13.1 | 13.1 |\n|  | The bytes alone | 6.5 | 6.5 |\n" in table
    assert "| 8 | `by_token` | dispatch FP8 | 13.1 | 50% |  | 250 |" in table
    assert "| 8 | `by_token` | dispatch BF16 | 13.1 | 120% (cache) |  | 250 |" in table
    assert "Other, push" in (tmp_path / "times.svg").read_text()

    job = {
        "device": "cuda",
        "ranks": 8,
        "sms": 16,
        "hidden": 7168,
        "experts": 256,
        "top_k": 8,
        "method": "graphs",
    }
    table = tabulate(report | job | {"device_name": "NVIDIA H100"}).stdout
    assert "| arena | Tokenferry | **13.1** | **13.1** (L2) |\n|  | DeepEP V2 | 30.3 | 33.5 |\n" in table
    assert "| 8 | `by_token` | dispatch FP8 | 13.1 | 50% | 13.0 | 250 |" in table
    assert "L2 served" in table
    assert "33.5" not in tabulate(report | job | {"device_name": "NVIDIA H200"}).stdout
    assert "expected a verified report" in tabulate(report | {"verified": False}).stderr
    assert "--peer needs a file" in tabulate(report, "--peer", "Other", tmp_path / "times.svg").stderr
