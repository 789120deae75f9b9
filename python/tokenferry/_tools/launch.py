"""Start the ranks of one machine, as processes or as threads."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from .. import _native
from .._errors import InvalidArgument
from .._ranks import ThreadRank, default_device_type
from .outcomes import Outcome, gather_results
from .workers import Workers, prepare_rank

Result = TypeVar("Result")

# Kernels of thread ranks wait for each other, so they must not share a queue or wait for a lazy load.
THREAD_RANK_CUDA_SETTINGS = {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "CUDA_MODULE_LOADING": "EAGER"}
_THREAD_EXIT_SECONDS = 5.0
_LONGEST_POLL_SECONDS = 2**31 // 1000
_LEAST_PROCESS_BYTES = 128 << 20  # Of its own, once it has imported PyTorch.


def launch(
    fn: Callable[..., Result],
    ranks: int,
    *args: Any,
    device: torch.device | str | None = None,
    threads: bool = False,
    timeout: float | None = 600.0,
) -> list[Result]:
    """Call `fn(process_group, *args)` on `ranks` local ranks and return the results in rank order.

    If a rank raises, the others are ended and its exception is raised here, with a note that names
    the rank. A process that dies gives `PeerLost`, and the deadline gives `Timeout`.

    Args:
        fn: For processes, a module-level function; a script must call `launch` under
            `if __name__ == "__main__":`. Arguments and results are pickled; tensors arrive on the CPU.
        ranks: How many ranks to start: at most 1024, and no more processes than fit in memory.
        device: Where the ranks' groups live by default. "cuda" deals the GPUs out to the ranks in turn;
            "cuda:1" puts all on that one. Default: `TOKENFERRY_DEVICE`, else a GPU, else the CPU.
        threads: False starts processes and passes their default Gloo group. True starts threads and
            passes a `ThreadRank`; on a GPU each has its own current stream, and the call should
            precede any other use of CUDA in the process. A thread cannot be killed: after a failure,
            one that does not return by itself is left running as a daemon.
        timeout: Seconds for the whole run, start-up included, or None for no deadline.
    """
    if not callable(fn):
        raise InvalidArgument(f"[launch] fn is a {type(fn).__name__}; expected a function")
    check_ranks("[launch] ranks", ranks, threads)
    longest = threading.TIMEOUT_MAX if threads else _LONGEST_POLL_SECONDS
    if timeout is not None and not 0 < timeout <= longest:
        raise InvalidArgument(
            f"[launch] timeout is {timeout!r}; expected seconds above 0 and up to {longest:.0f}, or None"
        )
    if threads:
        with environment(THREAD_RANK_CUDA_SETTINGS | dict(os.environ)):
            return _run_threads(fn, ranks, args, _checked_device(device), timeout)
    with contextlib.closing(Workers()) as workers:
        return workers.run(fn, ranks, args, _checked_device(device), timeout)


def check_ranks(name: str, ranks: int, threads: bool) -> None:
    """Refuse more ranks than a group can have, or more processes than this machine can hold."""
    limit = _native.limits["ranks"]
    if isinstance(ranks, bool) or not isinstance(ranks, int) or not 1 <= ranks <= limit:
        raise InvalidArgument(f"{name} is {ranks!r}; expected an integer from 1 to {limit}")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if not threads and ranks * _LEAST_PROCESS_BYTES > memory:
        raise InvalidArgument(
            f"{name} is {ranks}; the limit is {memory // _LEAST_PROCESS_BYTES} with {memory >> 30} GiB of "
            f"memory, since each process needs over {_LEAST_PROCESS_BYTES >> 20} MiB"
        )


@contextlib.contextmanager
def environment(settings: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the length of a block."""
    before = {name: os.environ.get(name) for name in settings if os.environ.get(name) != settings[name]}
    os.environ.update({name: settings[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _checked_device(device: torch.device | str | None) -> torch.device:
    name = default_device_type() if device is None else str(device)
    if name.partition(":")[0] not in ("cpu", "cuda"):
        raise InvalidArgument(f"[launch] device is {name!r}; expected 'cpu' or 'cuda'")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InvalidArgument(f"[launch] device is {name!r}, but PyTorch finds {count} CUDA devices here")
    return device


def _run_threads(
    fn: Callable[..., Any], ranks: int, args: tuple[Any, ...], device: torch.device, timeout: float | None
) -> list[Any]:
    members = ThreadRank.create(ranks, timeout)
    outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()

    def run_rank(member: ThreadRank) -> None:
        try:
            prepare_rank(member.rank(), ranks, device)
            with _own_stream(member) if device.type == "cuda" else contextlib.nullcontext():
                result = fn(member, *args)
            outcomes.put(Outcome(member.rank(), result))
        except BaseException as error:
            outcomes.put(Outcome(member.rank(), error=error))
            member.abort()
            # The frames hold the rank's group. Dropping it tells the peers that wait for this rank.
            traceback.clear_frames(error.__traceback__)

    def next_outcome(seconds: float | None) -> Outcome | None:
        with contextlib.suppress(queue.Empty):
            return outcomes.get(timeout=seconds)
        return None

    running = [
        threading.Thread(target=run_rank, args=(member,), name=f"rank {member.rank()}", daemon=True)
        for member in members
    ]
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # The ranks' streams may read the arguments.
    torch_threads = torch.get_num_threads()
    with environment({"TOKENFERRY_DEVICE": device.type}):
        try:
            for thread in running:
                thread.start()
            return gather_results(next_outcome, ranks, timeout)
        finally:
            members[0].abort()
            for thread in running:
                if thread.is_alive():
                    thread.join(_THREAD_EXIT_SECONDS / ranks)
            torch.set_num_threads(torch_threads)


@contextlib.contextmanager
def _own_stream(member: ThreadRank) -> Iterator[None]:
    stream = torch.cuda.Stream()
    # A process's first kernel that mixes dtypes makes later kernels of all streams wait for earlier ones.
    torch.ones(4, dtype=torch.int32, device="cuda").mul_(torch.tensor(True, device="cuda")).tolist()
    member.barrier()  # No rank may start to spin while another still sets up its device.
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()
