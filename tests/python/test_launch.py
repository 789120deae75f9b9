"""`tokenferry.launch`: results, failures, deadlines and clean-up."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tokenferry
import tokenferry.cli
from tokenferry._tools.workers import Workers

CPU = torch.device("cpu")


def describe_rank(process_group, base):
    total = torch.tensor([base + process_group.rank()])
    dist.all_reduce(total)
    return process_group.rank(), os.environ["TOKENFERRY_DEVICE"], total.to(torch.float8_e4m3fn)


def fail_on_rank_one(process_group):
    if process_group.rank() == 0:
        raise tokenferry.PeerLost("rank 1 closed its group")
    time.sleep(0.3)
    raise KeyError("the root cause")


def die_on_rank_one(process_group):
    if process_group.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def die_slowly_on_rank_one(process_group):
    """As a process on a GPU does, whose sockets close well before it has ended."""
    dist.barrier()
    if process_group.rank() == 1:
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(int(descriptor.name))) as end:
                if end.family != socket.AF_UNIX and end.getpeername():
                    end.shutdown(socket.SHUT_RDWR)
        time.sleep(0.7)
    die_on_rank_one(process_group)


def process_id(process_group):
    return os.getpid()


def sleep_for_long(process_group):
    time.sleep(1000)


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_what_pickle_cannot_restore(process_group):
    raise NeedsTwoArguments("this", "that")


@pytest.fixture
def no_new_processes():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_processes_share_a_group_and_return_in_rank_order(no_new_processes):
    results = tokenferry.launch(describe_rank, 2, 3, device="cpu")
    assert [(rank, kind, total.item()) for rank, kind, total in results] == [(0, "cpu", 7), (1, "cpu", 7)]


def test_the_root_cause_is_raised_with_its_rank_and_traceback(no_new_processes):
    with pytest.raises(KeyError, match="the root cause") as caught:
        tokenferry.launch(fail_on_rank_one, 2, device="cpu")
    assert caught.value.__notes__ == ["[launch] on rank 1 of 2"]
    assert "in fail_on_rank_one" in str(caught.value.__cause__)


@pytest.mark.parametrize("die", [die_on_rank_one, die_slowly_on_rank_one])
def test_a_death_is_reported_rather_than_the_broken_collective(no_new_processes, die):
    with pytest.raises(tokenferry.PeerLost, match="rank 1 was killed by signal 9"):
        tokenferry.launch(die, 2, device="cpu")


def test_the_deadline_ends_processes(no_new_processes):
    with pytest.raises(tokenferry.Timeout, match=r"ranks \[0\] of 1 .* 0.5 s"):
        tokenferry.launch(sleep_for_long, 1, device="cpu", timeout=0.5)


def test_workers_are_reused_until_a_run_fails(no_new_processes):
    workers = Workers()
    (first,) = workers.run(process_id, 1, (), CPU, 300)
    assert workers.run(process_id, 1, (), CPU, 300) == [first]
    with pytest.raises(tokenferry.Error, match=r"rank 0 raised .*NeedsTwoArguments: this and that"):
        workers.run(raise_what_pickle_cannot_restore, 1, (), CPU, 300)
    assert not is_running(first)
    workers.close()


SCRIPT = """
import os, time, tokenferry

def report_and_sleep(process_group):
    print(os.getpid(), flush=True)
    time.sleep(1000)

if __name__ == "__main__":
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tokenferry.launch(report_and_sleep, 1, device="cpu")
"""


@pytest.mark.cpu
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl_c", "killed"])
def test_no_rank_outlives_its_caller(tmp_path, signal_number):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=environment) as caller:
        rank_pid = int(next(line for line in caller.stdout if line.strip().isdigit()))
        caller.send_signal(signal_number)
    deadline = time.monotonic() + 30
    while is_running(rank_pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(rank_pid)
    if signal_number == signal.SIGINT:
        assert not list(tmp_path.glob("tokenferry-*"))


def test_threads_get_their_own_rank_and_stream(device):
    def describe(member, base):
        stream = torch.cuda.current_stream().cuda_stream if device.type == "cuda" else threading.get_ident()
        return member.all_gather_object(base + member.rank()), os.environ["TOKENFERRY_DEVICE"], stream

    gathered, kinds, streams = zip(
        *tokenferry.launch(describe, 3, 10, device=device, threads=True), strict=True
    )
    assert gathered == ([10, 11, 12],) * 3
    assert kinds == (device.type,) * 3
    assert len(set(streams)) == 3


def test_threads_leave_the_callers_settings_alone():
    before = dict(os.environ), torch.get_num_threads()
    tokenferry.launch(lambda member: None, 4, device="cpu", threads=True)
    assert (dict(os.environ), torch.get_num_threads()) == before


def test_a_failing_thread_releases_its_peers():
    def fail_or_wait(member):
        if member.rank() == 2:
            raise KeyError("the root cause")
        member.barrier()

    before = threading.active_count()
    with pytest.raises(KeyError, match="the root cause") as caught:
        tokenferry.launch(fail_or_wait, 3, device="cpu", threads=True)
    assert caught.value.__notes__ == ["[launch] on rank 2 of 3"]
    assert threading.active_count() <= before


def test_the_deadline_names_the_late_threads():
    with pytest.raises(tokenferry.Timeout, match=r"ranks \[1\] of 2"):
        tokenferry.launch(
            lambda member: time.sleep(2 * member.rank()), 2, device="cpu", threads=True, timeout=1
        )


@pytest.mark.parametrize(
    ("fn", "ranks", "options", "message"),
    [
        (3, 2, {}, "fn is a int"),
        (process_id, 0, {}, "ranks is 0"),
        (process_id, 2.0, {}, "ranks is 2.0"),
        (process_id, 10**8, {}, "ranks is 100000000; .* 1 to 1024"),
        (process_id, 1025, {"threads": True}, "ranks is 1025; .* 1 to 1024"),
        (process_id, 2, {"timeout": 0}, "timeout is 0"),
        (process_id, 2, {"timeout": 10**8}, "timeout is 100000000; .* up to 2147483"),
        (process_id, 2, {"timeout": float("inf"), "threads": True}, "timeout is inf"),
        (process_id, 2, {"device": "tpu"}, "device is 'tpu'"),
        (process_id, 2, {"device": "cuda:99"}, "device is 'cuda:99'"),
        (lambda process_group: None, 2, {"device": "cpu"}, "module-level function"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(no_new_processes, fn, ranks, options, message):
    with pytest.raises(tokenferry.InvalidArgument, match=message):
        tokenferry.launch(fn, ranks, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --ranks 1000", "--ranks is 1000; the limit is 8 with 1 GiB"),
        ("doctor --ranks 1000", "ranks is 1000; the limit is 8 with 1 GiB"),
        ("doctor --ranks 100000000", "the limit is 1024"),
        ("doctor --timeout 100000000", "the limit is 86400"),
        ("bench --tokens " + "9" * 400, "the limit is"),
    ],
    ids=range(5),
)
def test_the_commands_refuse_counts_that_cannot_run(
    no_new_processes, monkeypatch, capsys, arguments, message
):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1 << 18, "SC_PAGE_SIZE": 1 << 12}.get)
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(tokenferry.cli.main([*arguments.split(), "--device", "cpu"]))
    assert message in capsys.readouterr().err
