"""Events that work on both backends, and the stream of asynchronous calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

from . import _torch_internals as internals

Tensor = torch.Tensor
Result = TypeVar("Result")


def stream_of(tensor: torch.Tensor) -> int:
    """Return the current stream of its device, as native calls take it."""
    return internals.current_raw_stream(tensor.get_device()) if tensor.is_cuda else 0


class Event:
    """A point in a CUDA stream. CPU calls finish before they return, so there it is always past."""

    __slots__ = ("_event",)

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        """Record the event on `stream`; without one, the event has already happened."""
        self._event = None if stream is None else stream.record_event()

    @classmethod
    def record(cls, device: torch.device) -> Event:
        """Record an event on the current stream of `device`."""
        return cls(torch.cuda.current_stream(device) if device.type == "cuda" else None)

    def wait(self, stream: torch.cuda.Stream | None = None) -> None:
        """Make `stream`, or the current stream, wait for the event. The host does not wait."""
        if self._event is not None:
            self._event.wait(stream)

    def synchronize(self) -> None:
        """Wait on the host for the event."""
        if self._event is not None:
            self._event.synchronize()


class _HoldingEvent(Event):
    """Keeps a call's tensors until the stream that made the call has waited for it."""

    __slots__ = ("_held", "_home", "_side")

    def __init__(self, side: torch.cuda.Stream, home: torch.cuda.Stream, held: Sequence[Tensor]) -> None:
        self._side, self._home, self._held = side, home, held
        super().__init__(side)

    def wait(self, stream: torch.cuda.Stream | None = None) -> None:
        if stream is None:
            stream = _current_stream(internals.current_device())
        super().wait(stream)
        if stream == self._home:
            self._held = ()

    def synchronize(self) -> None:
        super().synchronize()
        self._held = ()

    def __del__(self) -> None:
        _record(self._held, self._side)


class SideStream:
    """The stream of a rank's asynchronous calls, and what PyTorch's allocator must know of their tensors."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1)
        self._index = device.index

    def run(
        self,
        work: Callable[[int], tuple[Result, Iterable[Tensor]]],
        inputs: Sequence[Tensor],
        after: Event | None,
        also_after: Event | None,
        hold: bool,
        switch: bool,
    ) -> tuple[Result, Event]:
        """Call `work(stream)`, which returns a result and its new tensors. See `Engine` for `hold`.

        Unless `switch` makes the side stream current, those belong to the current one, and are held too.
        """
        side, current = self.stream, _current_stream(self._index)
        (after or Event(current)).wait(side)
        if also_after is not None:
            also_after.wait(side)
        if not switch:
            try:
                result, outputs = work(side.cuda_stream)
            except BaseException:
                current.wait_stream(side)  # The call may have been made, and its tensors are about to go.
                raise
            return result, _HoldingEvent(side, current, [*inputs, *outputs])

        torch.cuda.set_stream(side)
        try:
            result, outputs = work(side.cuda_stream)
        except BaseException:
            _record(inputs, side)
            raise
        finally:
            torch.cuda.set_stream(current)
        _record(outputs, current)
        if hold:
            return result, _HoldingEvent(side, current, inputs)
        _record(inputs, side)
        return result, Event(side)

    def follow_current(self) -> None:
        self.stream.wait_stream(_current_stream(self._index))


_last_current: dict[int, torch.cuda.Stream] = {}


def _current_stream(index: int) -> torch.cuda.Stream:
    """`torch.cuda.current_stream`, which takes several microseconds to make its object."""
    stream = _last_current.get(index)
    if stream is None or stream.cuda_stream != internals.current_raw_stream(index):
        stream = _last_current[index] = torch.cuda.current_stream(index)
    return stream


def _record(tensors: Iterable[Tensor], stream: torch.cuda.Stream) -> None:
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(stream)
