"""Time each API on the CPU at shapes that it was not tuned for, beside plain PyTorch with Gloo.

python benchmarks/odd_shapes.py [--repeats 7] [--only map]

Two processes make round trips in which experts return their rows. Results are compared before they are timed.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import deep_ep
import tokenferry
from tokenferry._tools.launch import environment
from tokenferry.nn import ExpertParallelMoE

RANKS = 2
TOLERANCE = 0.15  # NVFP4 keeps two bits.
Pair = tuple[Callable[[], Tensor], Callable[[], Tensor]]


class Batch(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    experts: int

    @classmethod
    def draw(cls, tokens: int, hidden: int, top_k: int, experts: int) -> "Batch":
        weights, ids = torch.rand(tokens, experts).topk(top_k)
        return cls(torch.randn(tokens, hidden).bfloat16(), ids, weights, experts)

    def dense(self) -> Tensor:
        return torch.zeros(len(self.x), self.experts).scatter_(1, self.ids, self.weights)


def exchange(rows: Tensor, receives: list[int], sends: list[int]) -> Tensor:
    received = rows.new_empty(sum(receives), rows.shape[1])
    dist.all_to_all_single(received.view(torch.uint8), rows.view(torch.uint8), receives, sends)
    return received


def plain(batch: Batch, dense: bool = False, experts: Callable[..., Tensor] | None = None) -> Tensor:
    """With `dense`, a weight for every expert travels both ways, as HybridEP's contract has it."""
    chosen = torch.zeros(RANKS, len(batch.x), dtype=torch.bool)
    chosen.scatter_(0, (batch.ids // (batch.experts // RANKS)).T, True)
    counts, order = chosen.sum(1), chosen.nonzero()[:, 1]
    sends, receives = counts.tolist(), exchange(counts[:, None], [1] * RANKS, [1] * RANKS).flatten().tolist()
    parts = (batch.x, batch.ids, batch.dense() if dense else batch.weights)
    rows, ids, weights = (exchange(part[order], receives, sends) for part in parts)
    if dense:
        torch.zeros(len(batch.x), batch.experts).index_add_(0, order, exchange(weights, sends, receives))
    returned = exchange(rows if experts is None else experts(rows, ids, weights), sends, receives)
    return torch.zeros(batch.x.shape).index_add_(0, order, returned.float()).bfloat16()


def through_group(ranks: Any, batch: Batch, by_map: bool = False, cast: Any = None) -> Pair:
    group, experts = tokenferry.Group(ranks), batch.dense() > 0 if by_map else batch.ids

    def ours() -> Tensor:
        got = group.dispatch(batch.x, tokenferry.Routing(experts, batch.experts))
        return group.combine(got.x, got.plan, cast=cast).x

    return ours, partial(plain, batch)


def through_buffer(ranks: Any, batch: Batch) -> Pair:
    buffer = deep_ep.Buffer(ranks)

    def ours() -> Tensor:
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(batch.ids, batch.experts)
        rows, *_, handle, _ = buffer.dispatch(
            batch.x, None, per_rank, None, in_rank, per_expert, batch.ids, batch.weights
        )
        return buffer.combine(rows, handle)[0]

    return ours, partial(plain, batch)


def through_elastic(ranks: Any, batch: Batch) -> Pair:
    (tokens, hidden), top_k = batch.x.shape, batch.ids.shape[1]
    buffer = deep_ep.ElasticBuffer(ranks, num_max_tokens_per_rank=tokens, hidden=hidden, num_topk=top_k)

    def ours() -> Tensor:
        rows, _, _, handle, _ = buffer.dispatch(batch.x, batch.ids, batch.weights, num_experts=batch.experts)
        return buffer.combine(rows, handle)[0]

    return ours, partial(plain, batch)


def through_hybrid(ranks: Any, batch: Batch) -> Pair:
    buffer = deep_ep.HybridEPBuffer(ranks, batch.x.shape[1], len(batch.x), batch.experts // RANKS)

    def ours() -> Tensor:
        rows, probs, _, handle = buffer.dispatch(batch.x, None, batch.ids, batch.weights, batch.experts)
        return buffer.combine(rows, probs, handle)[0]

    return ours, partial(plain, batch, dense=True)


def through_layer(ranks: Any, batch: Batch, fp8: bool) -> Pair:
    hidden, group = batch.x.shape[1], tokenferry.Group(ranks)
    layer = ExpertParallelMoE(group, batch.experts, hidden, hidden // 2, fp8=fp8, dtype=torch.bfloat16)
    gate_up, down = (weight.to_local() for weight in (layer.gate_up_proj, layer.down_proj))

    def experts(rows: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out, local = torch.zeros_like(rows), ids - ranks.rank() * len(down)
        for expert in local[(local >= 0) & (local < len(down))].unique().tolist():
            tokens, columns = (local == expert).nonzero(as_tuple=True)
            gate, up = (rows[tokens] @ gate_up[expert].T).chunk(2, dim=1)
            made = (torch.nn.functional.silu(gate) * up) @ down[expert].T
            out.index_add_(0, tokens, made * weights[tokens, columns, None].bfloat16())
        return out

    return partial(layer, *batch[:3]), partial(plain, batch, experts=experts)


def through_bucket(ranks: Any, batch: Batch, nodes: int) -> Pair:
    """An all-reduce of the batch in FP32."""
    given = batch.x.float().flatten()
    with environment({"TOKENFERRY_RANKS_PER_NODE": str(RANKS // nodes)}):
        buffer = deep_ep.BucketBuffer(ranks, given.nbytes)
    bucket, copy = buffer.storage.view(torch.float32)[: len(given)].copy_(given), given.clone()

    def ours() -> Tensor:
        buffer.all_reduce(bucket).wait()
        return bucket

    def gloo() -> Tensor:
        dist.all_reduce(copy)
        return copy

    return ours, gloo


# Tokens per rank, hidden size, top-k and experts.
CASES: list[tuple[str, Callable[[Any, Batch], Pair], tuple[int, int, int, int]]] = [
    ("`Group`", through_group, (1, 7168, 8, 256)),
    ("`Group`", through_group, (257, 16392, 2, 6)),
    ("`Group`", through_group, (1000, 520, 32, 1000)),
    ("`Group`", through_group, (30001, 7, 6, 62)),
    ("`Group`, by a map", partial(through_group, by_map=True), (30001, 7, 6, 62)),
    ("`Group`, FP8 combine", partial(through_group, cast="fp8"), (1000, 2880, 4, 128)),
    ("`Group`, NVFP4 combine", partial(through_group, cast="nvfp4"), (1000, 2880, 4, 128)),
    ("`Buffer`", through_buffer, (3, 2880, 4, 128)),
    ("`Buffer`", through_buffer, (5000, 96, 10, 510)),
    ("`ElasticBuffer`", through_elastic, (3, 2880, 4, 128)),
    ("`ElasticBuffer`", through_elastic, (5000, 96, 10, 510)),
    ("`HybridEPBuffer`", through_hybrid, (3, 2880, 4, 128)),
    ("`HybridEPBuffer`", through_hybrid, (301, 96, 6, 8190)),
    ("The layer", partial(through_layer, fp8=False), (3, 512, 6, 62)),
    ("The layer, `fp8=True`", partial(through_layer, fp8=True), (3, 512, 6, 62)),
    ("`BucketBuffer`, all-reduce", partial(through_bucket, nodes=1), (3072, 4096, 1, 2)),
    ("`BucketBuffer`, all-reduce, two nodes", partial(through_bucket, nodes=2), (3072, 4096, 1, 2)),
]


def milliseconds(call: Callable[[], Tensor], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@torch.no_grad()
def measure(ranks: Any, repeats: int, only: str) -> None:
    torch.manual_seed(ranks.rank())
    for name, prepare, shape in (case for case in CASES if only in case[0]):
        calls = prepare(ranks, Batch.draw(*shape))
        actual, expected = (call().float() for call in calls)
        if not (actual - expected).norm() < TOLERANCE * expected.norm():
            raise RuntimeError(f"{name} differs from plain PyTorch at {shape}")
        ours, theirs = (milliseconds(call, repeats) for call in calls)
        if ranks.rank() == 0:
            size = "{} x {}, top-{} of {}".format(*shape)
            print(f"| {name} | {size} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=7, help="default: %(default)s")
    parser.add_argument("--only", default="", help="the cases with this in their name")
    options = parser.parse_args()
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    os.environ.setdefault("UCX_TLS", "tcp")
    print("| Through | Tokens x hidden, experts | ms | PyTorch and Gloo, ms | Ratio |\n|---|---|---|---|---|")
    tokenferry.launch(measure, RANKS, options.repeats, options.only, device="cpu")


if __name__ == "__main__":
    main()
