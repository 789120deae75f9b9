"""Time the MoE layer with and without spare experts, and the planning that they add.

python benchmarks/balancing.py [--routing FILE --layers 9 18] [--device cpu|cuda] [--tokens 4096] ...

All ranks are threads on one device. On a GPU a green context confines each to SMs of its own. Otherwise a
busy rank would take the SMs of an idle one, and skew would cost nothing. A step is forward and backward, with
all transfers of rows, weights and gradients. With a capacity, a GPU replays it as a CUDA graph, seven times.
Otherwise it runs eagerly --steps times, and the threads take turns on the host.
"""

import argparse
import contextlib
import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import tokenferry
from tokenferry._tools.bench.balance import measure_balance
from tokenferry._tools.bench.job import make_job
from tokenferry._tools.bench.paths import Settings
from tokenferry._tools.bench.ranks import Ranks, prepare_cuda, run_on_ranks
from tokenferry._tools.bench.run import device_name
from tokenferry._tools.bench.timing import GraphTimer
from tokenferry._tools.bench.workload import Workload

DEFAULTS = {
    "cuda": {
        "ranks": 8,
        "tokens": 4096,
        "hidden": 4096,
        "intermediate": 2048,
        "spare_experts": 2,
        "steps": 5,
    },
    "cpu": {"ranks": 2, "tokens": 512, "hidden": 256, "intermediate": 128, "spare_experts": 2, "steps": 5},
}
EXPERTS, TOP_K = 64, 6  # Without a routing file.
SMS = 16
TOLERANCE = {torch.bfloat16: 2e-2, torch.float32: 1e-4}


def confined_streams(count: int) -> list[torch.cuda.Stream]:
    """PyTorch's own green contexts each start from the whole device, so they would share SMs."""
    sm_resource, ignore_coscheduling, default_stream, non_blocking = 1, 1, 1, 1
    resource = ctypes.c_uint64 * 18  # CUdevResource
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")

    whole, shares, found = resource(), (resource * count)(), ctypes.c_uint(count)
    call("cuDeviceGetDevResource", 0, whole, sm_resource)
    call("cuDevSmResourceSplitByCount", shares, ctypes.byref(found), whole, None, ignore_coscheduling, SMS)
    if found.value < count:
        raise RuntimeError(f"the GPU has {SMS} SMs for only {found.value} ranks")
    streams: list[torch.cuda.Stream] = []
    for share in shares:
        description, context, stream = (ctypes.c_void_p() for _ in range(3))
        call("cuDevResourceGenerateDesc", ctypes.byref(description), share, 1)
        call("cuGreenCtxCreate", ctypes.byref(context), description, 0, default_stream)
        call("cuGreenCtxStreamCreate", ctypes.byref(stream), context, non_blocking, 0)
        streams.append(torch.cuda.ExternalStream(stream.value))
    return streams


@contextlib.contextmanager
def lined_up(ranks: Ranks, group: tokenferry.Group) -> Iterator[None]:
    """Ranks make each collective call together, so that none loads a kernel while a peer's waits for it."""
    engine, names = group._engine, ("dispatch", "combine", "call")

    def together(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        ranks.phase(lambda: None)
        return ranks.phase(lambda: method(*arguments, **options))

    for name in names:
        setattr(engine, name, functools.partial(together, getattr(engine, name)))
    yield
    for name in names:
        delattr(engine, name)


def time_layer(ranks: Ranks, layer: Any, workload: Workload, options: argparse.Namespace) -> None:
    group, dtype, span = layer.group, layer.down_proj.dtype, workload.span(ranks.rank)
    source = {"device": ranks.device, "generator": torch.Generator(ranks.device).manual_seed(ranks.rank)}
    x, grad = (torch.randn(workload.tokens, options.hidden, dtype=dtype, **source) for _ in range(2))
    ids, weights = (
        torch.tensor(array[span], device=ranks.device) for array in (workload.ids, workload.weights)
    )
    inputs = (x.requires_grad_(), weights.requires_grad_(), *layer.parameters())

    def step() -> tuple[Tensor, ...]:
        out = layer(x, ids, weights)
        return out.detach(), *torch.autograd.grad(out, inputs, grad)

    def seconds() -> float:
        start = time.perf_counter()
        step()
        group.synchronize()
        return time.perf_counter() - start

    def milliseconds() -> float:
        if ranks.on_gpu and layer.capacity:
            with contextlib.closing(GraphTimer(ranks, step, group.check, 1)) as timer:
                return timer.microseconds() / 1e3
        times = [max(ranks.gather(ranks.phase(seconds))) for _ in range(1 + options.steps)]
        return statistics.median(times[1:]) * 1e3

    def compare(actual: tuple[Tensor, ...]) -> None:
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            error = (ours - theirs).norm(dtype=torch.float32) / theirs.norm(dtype=torch.float32)
            if not error < TOLERANCE[dtype]:
                raise RuntimeError(f"result {index} is {error:.2g} away from that without spare experts")

    spares = options.spare_experts
    bound = group.row_bound(workload.tokens, workload.top_k, workload.experts, spares)
    expected: tuple[Tensor, ...] = ()
    plain_ms = {}
    report(
        ranks,
        f"\n{workload.origin}\n{'spare':>6}{'capacity':>10}{'busiest/mean':>14}{'step ms':>10}{'gain':>7}",
    )
    for layer.spare_experts, layer.capacity in ((0, None), (spares, None), (0, bound), (spares, bound)):
        ranks.release_memory()
        plan = ranks.phase(lambda: layer.plan(ids))
        rows = ranks.gather(int(plan.expert_counts.sum()))
        with lined_up(ranks, group):
            results = step()
        expected = expected or results
        ranks.phase(functools.partial(compare, results))
        del results
        ms = milliseconds()
        gain = plain_ms.setdefault(layer.capacity, ms) / ms
        skew = max(rows) / statistics.mean(rows)
        report(ranks, f"{layer.spare_experts:6}{layer.capacity or '-':>10}{skew:14.2f}{ms:10.2f}{gain:7.3f}")


def time_planning(ranks: Ranks, workloads: list[Workload], spares: int) -> None:
    report(ranks, f"\n{'plan us':>8}{'balanced':>10}{'copies':>8}{'tokens':>8}  routing")
    for workload in workloads:
        found = measure_balance(ranks, workload, spares, Settings(SMS, False))
        before, after = found["before"], found["after"]
        figures = f"{before['plan_us']:8.1f}{after['plan_us']:10.1f}{after['copies']:8}{workload.tokens:8}"
        report(ranks, f"{figures}  {workload.origin}")


def report(ranks: Ranks, text: str) -> None:
    if ranks.rank == 0:
        print(text, flush=True)


def run_rank(ranks: Ranks, options: argparse.Namespace, workloads: list[list[Workload]]) -> None:
    report(ranks, f"{device_name(ranks.device)}, PyTorch {torch.__version__}")
    report(ranks, ", ".join(f"{name} {getattr(options, name)}" for name in DEFAULTS["cuda"]))
    time_planning(ranks, workloads[0], options.spare_experts)
    if ranks.on_gpu:
        streams = ranks.gather(ranks.phase(lambda: confined_streams(ranks.size) if ranks.rank == 0 else []))[
            0
        ]
        torch.cuda.set_stream(streams[ranks.rank])
    group = tokenferry.Group(ranks.process_group, device=ranks.device, sms=SMS, timeout=options.timeout)
    with group, torch.autograd.set_multithreading_enabled(False):
        sizes = (workloads[0][0].experts, options.hidden, options.intermediate)
        dtype = torch.bfloat16 if ranks.on_gpu else torch.float32
        layer = tokenferry.nn.ExpertParallelMoE(group, *sizes, dtype=dtype)
        for workload, *_ in workloads:
            ranks.phase(lambda: None)
            time_layer(ranks, layer, workload, options)


def main() -> None:
    prepare_cuda("engine", eager=False)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--device", choices=list(DEFAULTS), default="cuda" if torch.cuda.device_count() else "cpu"
    )
    parser.add_argument(
        "--routing", metavar="FILE", help="as for tokenferry bench; uniform routing is timed too"
    )
    parser.add_argument("--layers", type=int, nargs="+", default=[None], help="of the routing file")
    parser.add_argument("--timeout", type=float, default=100, help="seconds that a rank waits for another")
    for name in DEFAULTS["cuda"]:
        defaults = f"default: {DEFAULTS['cuda'][name]} on a GPU, {DEFAULTS['cpu'][name]} on the CPU"
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help=defaults)
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    options = parser.parse_args()
    if min(getattr(options, name) for name in DEFAULTS["cuda"]) < 1:
        parser.error("every size must be at least 1")

    job = functools.partial(make_job, options.device, options.ranks, hidden=options.hidden)
    tokens = [options.tokens, max(1, options.tokens // 8), max(1, options.tokens // 32)]
    layers = options.layers if options.routing else []
    workloads = [job(tokens=tokens, routing=options.routing, layer=layer).workloads for layer in layers]
    experts, top_k = (workloads[0][0].experts, workloads[0][0].top_k) if workloads else (EXPERTS, TOP_K)
    workloads.insert(1, job(tokens=tokens, experts=experts, top_k=top_k).workloads)
    run_on_ranks(run_rank, options.ranks, options.device, True, options, workloads)


if __name__ == "__main__":
    main()
