"""The examples and the layer benchmark, run as a user runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]


def run(script, device, *options):
    command = [sys.executable, str(ROOT / script), "--device", device.type, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_sharded_loss_falls_and_follows_one_process(device):
    header, *lines = run("examples/train_moe.py", device)
    _, sharded, single = zip(*(map(float, line.split()) for line in lines), strict=True)
    assert "4 ranks" in header
    assert len(sharded) == 50
    assert sharded == pytest.approx(single, rel=5e-3)
    assert sharded[-1] < sharded[0] / 4


@pytest.mark.cpu
def test_fine_tuning_resumes_on_fewer_ranks_and_follows_one_process(tmp_path):
    transformers = pytest.importorskip("transformers")
    command = [sys.executable, str(ROOT / "examples/finetune.py"), "--output", str(tmp_path)]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=on_cpu, capture_output=True, text=True, timeout=400, check=False)
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
        assert "needs transformers 5.27" in done.stderr
        return
    assert done.returncode == 0, done.stderr
    labels, *columns = zip(*(line.rsplit(maxsplit=2) for line in done.stdout.splitlines()[1:]), strict=True)
    sharded, single = (list(map(float, column)) for column in columns)
    assert labels == (*["4 ranks"] * 4, *["2 ranks"] * 4, "export")
    assert sharded == pytest.approx(single, rel=1e-4)
    assert sharded[-1] < sharded[0] * 0.7


def test_the_decode_loop(device):
    sequences = [line.split()[2:] for line in run("examples/decode_graph.py", device)]
    assert [len(tokens) for tokens in sequences] == [16, 16]
    assert sequences[0] != sequences[1]
    assert all(len(set(tokens)) > 1 for tokens in sequences)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("", ("PyTorch", "Tokenferry")),
        ("--fp8", ("BF16", "FP8")),
        ("--shared 64", ("Afterwards", "Overlapped")),
    ],
)
def test_the_layer_benchmark_checks_and_reports(device, mode, names):
    sizes = "--ranks 3 --experts 6 --tokens 32 --hidden 128 --steps 1"
    lines = run("benchmarks/layer.py", device, *f"{sizes} {mode}".split())
    rows = {line.split()[0]: line.split()[1:4] for line in lines if line.startswith(names)}
    assert tuple(rows) == names
    for total, gemm, other in (map(float, row) for row in rows.values()):
        assert min(gemm, other) > 0
        assert total == pytest.approx(gemm + other, abs=0.02)


@pytest.mark.cpu
def test_the_benchmark_of_odd_shapes_checks_and_reports(device):
    command = [sys.executable, ROOT / "benchmarks/odd_shapes.py", "--repeats", "1", "--only", "Hybrid"]
    rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    assert len(rows) == 2 and all(float(row.split(" | ")[2]) > 0 for row in rows)


@pytest.mark.cpu
def test_the_layer_benchmark_checks_and_prints_its_tables(device):
    lines = run("benchmarks/layer.py", device, "--tables", "--steps", "1")
    *served, trained = (line.strip("| ").split(" | ")[1:] for line in lines if line.startswith("| 256 x"))
    assert [(row[0], len(row)) for row in served] == [("1", 8), ("128", 8)]
    assert all(float(cell) > 0 for cell in (*served[0][:6], *served[1][:6], *trained[:2], *trained[3:5]))
