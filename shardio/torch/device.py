"""Pin groups of batches and copy them to a device, ahead of their use."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from shardio.errors import ShardWarning, UsageError
from shardio.torch.batch import can_pin
from shardio.torch.group import Group, Single


def choose(device: torch.device | str | int | None, pin_memory: bool | None) -> tuple[torch.device | None, bool]:
    """The device to copy to, if any, and whether to pin."""
    try:
        target = None if device is None else torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={device!r} is not a device: {error}") from None
    if target is not None and target.type == "cuda" and not torch.cuda.is_available():
        warnings.warn(f"device={device!r}, but there is no GPU: batches stay on the CPU", ShardWarning, stacklevel=3)
        target = None
    if target is not None and target.type == "cpu":
        target = None
    wanted = (target is not None and target.type == "cuda") if pin_memory is None else pin_memory
    return target, wanted and can_pin()


class Mover:
    """Made in the consumer's thread, whose current GPU it takes, and called in the background."""

    def __init__(self, device: torch.device | None, pin: bool) -> None:
        self._device, self._pin = device, pin
        self._consumer = threading.current_thread()
        self._gpu: int | None = None
        self._stream: torch.cuda.Stream | None = None
        if device is not None and device.type == "cuda":
            self._gpu = torch.cuda.current_device() if device.index is None else device.index
            self._device, self._stream = torch.device("cuda", self._gpu), torch.cuda.Stream(self._gpu)
        elif pin:
            self._gpu = torch.cuda.current_device()

    def __call__(self, group: Group | Single) -> Iterator[Any]:
        moved: list[Tensor] = []

        def move(tensor: Tensor) -> Tensor:
            # Always a fresh pinned buffer: reusing one would overwrite a copy in flight, or a batch that was kept.
            tensor = tensor.pin_memory() if self._pin and tensor.is_cpu else tensor
            moved.append(tensor.to(self._device, non_blocking=self._stream is not None))
            return moved[-1]

        # A new thread starts on GPU 0, and pinning or switching streams from there would make a context on it.
        if self._gpu is not None and threading.current_thread() is not self._consumer:
            torch.cuda.set_device(self._gpu)
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            group.change(move, Tensor.pin_memory if self._pin else None)
        if self._stream is None:
            return iter(group)
        return _on_arrival(group, moved, self._stream.record_event(), self._stream.device)


def _on_arrival(
    group: Group | Single, tensors: list[Tensor], copied: torch.cuda.Event, device: torch.device
) -> Iterator[Any]:
    """Runs in the consumer's thread, and makes its stream wait for a copy that may still be running."""
    user = None
    for batch in group:
        current = torch.cuda.current_stream(device)
        if user is None or user != current:
            current.wait_event(copied)
            for tensor in tensors:  # or the allocator could hand their memory to the next copy too early
                tensor.record_stream(current)
            user = current
        yield batch
