"""Dispatch and combine in plain PyTorch: indexing and all-to-all.

It is given every advantage that is not the job itself. The split sizes are known beforehand, so
the host never waits; receive buffers are reused; and the small fields travel in one message.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import embedding_bag

from .paths import Combine, Dispatch, Path
from .ranks import Ranks
from .reference import Received
from .workload import Case

Tensor = torch.Tensor


def transport_name(ranks: Ranks) -> str:
    return "direct copies" if ranks.are_threads else "NCCL" if ranks.own_gpus else "Gloo"


class BaselinePath(Path):
    def open(self) -> None:
        ranks = self.ranks
        self._inboxes: dict[str, Tensor] = {}
        self._peer_inboxes = ranks.gather(self._inboxes) if ranks.are_threads else None
        self._nccl = dist.new_group(backend="nccl") if transport_name(ranks) == "NCCL" else None

    def close(self) -> None:
        self._inboxes.clear()
        if self._nccl is not None:
            dist.destroy_process_group(self._nccl)

    def dispatcher(self, case: Case, crossed_bytes: Tensor | None = None) -> Dispatch:
        reference, workload, rank = self.reference, self.workload, self.ranks.rank
        tokens, top_k, local_experts = workload.tokens, workload.top_k, reference.local_experts
        x, scales = reference.payload(case)
        rows = x.view(torch.uint8)
        floats = [reference.weights] if scales is None else [reference.weights, scales]
        width = top_k + sum(part.shape[1] for part in floats)
        send_rows = self._all_to_all("rows", workload.traffic, rows.shape[1], torch.uint8)
        send_fields = self._all_to_all("fields", workload.traffic, width, torch.int32)
        sent, choices = int(workload.traffic[rank].sum()), int(workload.choice_traffic[:, rank].sum())
        first_experts = reference.tensor(workload.first_experts)

        def dispatch() -> Received:
            # Row 0 collects the ids of -1.
            skips = torch.ones(workload.ranks + 1, tokens, dtype=torch.uint8, device=x.device)
            skips.scatter_(0, torch.bucketize(reference.ids, first_experts, right=True).T, 0)
            order = skips[1:].flatten().argsort(stable=True)[:sent] % tokens
            fields = torch.cat([reference.ids.int(), *(part.view(torch.int32) for part in floats)], dim=1)
            got, fields = send_rows(_take(rows, order)), send_fields(fields.index_select(0, order))

            ids = fields[:, :top_k] - reference.first_expert
            elsewhere = (ids < 0) | (ids >= local_experts)
            weights, got_scales = fields[:, top_k:].view(torch.float32).tensor_split([top_k], dim=1)
            if case.layout == "by_token":
                ids, weights = ids.masked_fill_(elsewhere, -1), weights.masked_fill(elsewhere, 0)
                return Received(got.view(x.dtype), got_scales.contiguous(), ids, weights, None)
            order = ids.masked_fill_(elsewhere, local_experts).flatten().argsort(stable=True)[:choices]
            sources = order // top_k
            got = _take(got, sources).view(x.dtype)
            return Received(got, got_scales.index_select(0, sources), None, weights.flatten()[order], None)

        return dispatch

    def combiner(self, case: Case, crossed_bytes: Tensor | None = None) -> Combine:
        workload, rank = self.workload, self.ranks.rank
        send_back = self._all_to_all("sums", workload.traffic.T, 2 * workload.hidden, torch.uint8)
        sum_ranks = self._summer(workload.choices[rank].T.nonzero()[1], workload.tokens)
        arrived, sources = np.unique(
            self.reference.placements["by_expert"].tokens.cpu().numpy(), return_inverse=True
        )
        sum_experts = self._summer(sources, len(arrived))

        def combine(x: Tensor, handle: None) -> Tensor:
            if case.layout == "by_expert":
                x = sum_experts(x)
            return sum_ranks(send_back(x.view(torch.uint8)).view(x.dtype))

        return combine

    def _summer(self, targets: np.ndarray, count: int) -> Callable[[Tensor], Tensor]:
        """Return a function that adds row i to sum `targets[i]`, in one pass and in FP32."""
        order = targets.argsort(kind="stable")
        rows = self.reference.tensor(order)
        offsets = self.reference.tensor(np.searchsorted(targets[order], np.arange(count)))
        if len(targets) == 0:
            return lambda x: x.new_zeros(count, x.shape[1])
        return lambda x: embedding_bag(rows, x, offsets, mode="sum")

    def _all_to_all(
        self, name: str, traffic: np.ndarray, width: int, dtype: torch.dtype
    ) -> Callable[[Tensor], Tensor]:
        """Return a function that sends `traffic[source, destination]` rows and returns those received."""
        rank, peers = self.ranks.rank, self._peer_inboxes
        sends, receives = traffic[rank].tolist(), traffic[:, rank].tolist()
        inbox = self._inboxes[name] = torch.zeros(sum(receives), width, dtype=dtype, device=self.ranks.device)
        starts = traffic[:rank].sum(0).tolist()

        def exchange(rows: Tensor) -> Tensor:
            if peers is None:
                dist.all_to_all_single(inbox, rows, receives, sends, self._nccl or self.ranks.process_group)
                return inbox
            # Thread ranks do not wait for each other, which can only flatter the baseline. Every
            # call sends the same bytes, so from the second one on the inbox is right at any moment.
            for inboxes, start, part in zip(peers, starts, rows.split(sends), strict=True):
                inboxes[name][start : start + len(part)].copy_(part)
            return inbox

        return exchange


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """Gather rows of bytes as wider elements, which PyTorch moves faster."""
    wide = rows.view(torch.int64) if rows.shape[1] % 8 == 0 else rows
    return wide.index_select(0, index).view(torch.uint8)
