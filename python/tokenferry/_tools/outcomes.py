"""Collect what launched ranks return, and pick the root cause when several fail."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._errors import Masked, OutOfStep, PeerError, PeerLost, Timeout

# How long to listen for a better explanation after a rank's own error, and after one that blames a peer.
_GRACE_SECONDS = 0.2
_GRACE_SECONDS_AFTER_BLAME = 3.0


@dataclass(slots=True)
class Outcome:
    """How one rank's function ended."""

    rank: int
    result: Any = None
    error: BaseException | None = None
    died: bool = False

    @property
    def blames_peer(self) -> bool:
        ours = isinstance(self.error, (Masked, OutOfStep, PeerError, PeerLost, Timeout))
        # Gloo has no class for a closed connection. On a GPU, a process may end well after its sockets.
        return not self.died and (ours or "by peer" in str(self.error))


def gather_results(
    next_outcome: Callable[[float | None], Outcome | None], ranks: int, timeout: float | None
) -> list[Any]:
    """Return all results in rank order, or raise. `next_outcome(seconds)` gives None if none came."""
    deadline = None if timeout is None else time.monotonic() + timeout
    ended: dict[int, Outcome] = {}
    cause: Outcome | None = None
    while len(ended) < ranks:
        outcome = next_outcome(None if deadline is None else max(0.0, deadline - time.monotonic()))
        if outcome is None:
            break
        ended[outcome.rank] = outcome
        if outcome.error is not None and (cause is None or _weight(outcome) > _weight(cause)):
            cause = outcome
            deadline = time.monotonic() + (
                _GRACE_SECONDS_AFTER_BLAME if cause.blames_peer else _GRACE_SECONDS
            )
    if cause is not None and cause.error is not None:
        notes = getattr(cause.error, "__notes__", [])  # BaseException.add_note needs Python 3.11.
        vars(cause.error)["__notes__"] = [*notes, f"[launch] on rank {cause.rank} of {ranks}"]
        raise cause.error
    if len(ended) < ranks:
        late = [rank for rank in range(ranks) if rank not in ended]
        raise Timeout(f"[launch] ranks {late} of {ranks} did not finish within the timeout of {timeout:g} s")
    return [ended[rank].result for rank in range(ranks)]


def _weight(outcome: Outcome) -> int:
    """A death explains any error of a peer, and a rank's own error explains one that blames a peer."""
    return 2 if outcome.died else 0 if outcome.blames_peer else 1
