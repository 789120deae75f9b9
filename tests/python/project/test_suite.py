"""The tests themselves pass on a machine that lacks an optional part."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

NETWORK_TESTS = Path(__file__).resolve().parents[1] / "network"


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("required", "outcome"), [("0", pytest.ExitCode.OK), ("1", pytest.ExitCode.TESTS_FAILED)]
)
def test_without_ucx_the_network_tests_are_skipped_unless_it_is_required(required, outcome, tmp_path):
    settings = {
        "TOKENFERRY_UCX_LIBRARY": str(tmp_path / "libucp.so"),
        "TOKENFERRY_REQUIRE_UCX": required,
        "TOKENFERRY_TEST_DEVICES": "cpu",
    }
    command = [sys.executable, "-m", "pytest", "-qx", "-rsfE", "-p", "no:cacheprovider", NETWORK_TESTS]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == outcome and "pip install libucx" in done.stdout, done.stdout + done.stderr
