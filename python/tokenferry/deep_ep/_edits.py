"""Finds edits of a handle's tensors by their contents, since a kernel may have made them.

The host does not wait: a refusal turns the plan into a failed one, which the next call on it reports on every
rank. Only tensors that the caller has read from a handle, or put there, cost anything.
"""

from __future__ import annotations

from typing import Any

import torch

from tokenferry import InvalidArgument, Plan
from tokenferry.unstable import plan_table, torch_internals

from ._common import describe

Tensor = torch.Tensor


class Copy:
    """A tensor that is worked out from a plan once, and again only after a graph replay has remade that."""

    def __init__(self, plan: Plan, tensor: Tensor) -> None:
        self.tensor = tensor
        self._plan_id = plan_table(plan, "id")
        # A plan with exact sizes cannot be captured.
        self._copied_id = self._plan_id.clone() if plan.num_received_tokens is None else None

    @property
    def may_be_stale(self) -> bool:
        return self._copied_id is not None

    def is_stale(self) -> Tensor:
        assert self._copied_id is not None
        return self._plan_id != self._copied_id

    @classmethod
    def kept(cls, copy: Copy | None, plan: Plan, current: Tensor) -> Copy:
        """Return `copy`, brought up to date, or else one that adopts `current`."""
        if copy is None:
            return cls(plan, current)
        if copy._copied_id is not None:
            with torch.inference_mode():  # It may have been made there.
                torch.where(copy.is_stale(), current, copy.tensor, out=copy.tensor)
                copy._copied_id.copy_(copy._plan_id)
        return copy


def refuse_unless(plan: Plan, condition: Tensor) -> None:
    """`condition` is one boolean on the plan's device."""
    with torch.inference_mode():
        plan_table(plan, "marks").mul_(condition)


def refuse_if_edited(call: str, name: str, plan: Plan, given: Any, true: Tensor, copy: Copy | None) -> None:
    """Compare what a handle holds with what its dispatch made. `copy` is what the handle has shown."""
    if not isinstance(given, Tensor) or (given.shape, given.device) != (true.shape, true.device):
        raise InvalidArgument(
            f"[{call}] {name} is {describe(given)}; its dispatch made {describe(true)} on {true.device}"
        )
    if not given.is_cuda:
        if not torch.equal(given, true):
            raise InvalidArgument(f"[{call}] {name} has been edited; a handle's routes cannot be changed")
        return
    same = given.eq(true).all()
    if copy is not None and given is copy.tensor and copy.may_be_stale:
        same = same | copy.is_stale()
    refuse_unless(plan, same)


def version_of(tensor: Tensor) -> int | None:
    """Return the count of PyTorch's writes to `tensor`, if it keeps one."""
    return None if tensor.is_inference() else torch_internals.version_of(tensor)
