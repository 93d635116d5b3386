"""The transfer stage: pins batches and copies them to a device, ahead of their use."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import nullcontext
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from shardio.errors import ShardWarning, UsageError
from shardio.read.pad import PaddedBatches
from shardio.torch.batch import Batch, BatchSpec, cut_batches, map_columns


def choose_device(device: torch.device | str | int | None, pin_memory: bool | None) -> tuple[torch.device | None, bool]:
    """From the user's arguments, return the device to copy to, if any, and whether to pin."""
    try:
        target = None if device is None else torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={device!r} is not a device: {error}") from None
    if target is not None and target.type == "cuda" and not torch.cuda.is_available():
        warnings.warn(f"device={device!r}, but there is no GPU: batches stay on the CPU", ShardWarning, stacklevel=3)
        target = None
    if target is not None and target.type == "cpu":
        target = None
    if pin_memory is None:
        pin_memory = target is not None and target.type == "cuda"
    return target, pin_memory and torch.cuda.is_available()


class _PendingCopy(NamedTuple):
    """Tensors whose copy to a GPU may still be running, and the event that marks its end."""

    tensors: list[Tensor]
    done: torch.cuda.Event
    device: torch.device


class DeviceTransfer:
    """Moves the batches of one pass. It is made in the consumer's thread, and may be called in another."""

    def __init__(self, device: torch.device | None, pin: bool) -> None:
        self._device = device
        self._pin = pin
        self._consumer = threading.current_thread()
        self._gpu: int | None = None
        self._stream: torch.cuda.Stream | None = None
        if device is not None and device.type == "cuda":
            self._gpu = torch.cuda.current_device() if device.index is None else device.index
            self._device = torch.device("cuda", self._gpu)
            self._stream = torch.cuda.Stream(self._gpu)
        elif pin:
            self._gpu = torch.cuda.current_device()

    def send_padded(self, padded: PaddedBatches, spec: BatchSpec) -> Iterator[Batch]:
        """Move many batches with one copy for each column, and return an iterator over them for the consumer."""
        tensors = {
            name: torch.from_numpy(column.cells(0, len(padded.sizes)))
            for name, column in padded.columns.items()
            if not isinstance(column.values, list)
        }
        moved, pending = self._move(tensors)
        return _after_copy(cut_batches(padded, spec._replace(is_pinned=self._pin), moved), pending)

    def send_batch(self, batch: Any) -> Iterator[Any]:
        """Move one batch of any type, and return an iterator over just that batch for the consumer."""
        moved, pending = self._move(batch)
        return _after_copy([moved], pending)

    def _move(self, value: Any) -> tuple[Any, _PendingCopy | None]:
        moved: list[Tensor] = []

        def move_tensor(tensor: Tensor) -> Tensor:
            # The pinned buffer is always new. Reusing one could overwrite a running copy, or a batch that was kept.
            if self._pin and tensor.is_cpu:
                tensor = tensor.pin_memory()
            moved.append(tensor.to(self._device, non_blocking=self._stream is not None))
            return moved[-1]

        # A new thread starts on GPU 0, and pinning or switching streams from there would make a context on that GPU.
        if self._gpu is not None and threading.current_thread() is not self._consumer:
            torch.cuda.set_device(self._gpu)
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            value = self._map_tensors(value, move_tensor)
        if self._stream is None:
            return value, None
        return value, _PendingCopy(moved, self._stream.record_event(), self._stream.device)

    def _map_tensors(self, value: Any, move: Callable[[Tensor], Tensor]) -> Any:
        """Return a copy of any nest of containers, with each tensor in it moved."""
        if isinstance(value, Tensor):
            return move(value)
        if isinstance(value, Batch):
            return map_columns(value, move, pins=self._pin)
        if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
            return PackedSequence(move(value.data), value.batch_sizes, *self._map_tensors(value[2:], move))
        if isinstance(value, Mapping):
            changed = copy(value) if isinstance(value, MutableMapping) else {}
            changed.update({key: self._map_tensors(item, move) for key, item in value.items()})
            return changed
        if isinstance(value, list | tuple):
            rebuild = getattr(value, "_make", type(value))  # A named tuple is built by its `_make`.
            return rebuild([self._map_tensors(item, move) for item in value])
        if is_dataclass(value) and not isinstance(value, type):
            value = copy(value)
            for field in fields(value):
                object.__setattr__(value, field.name, self._map_tensors(getattr(value, field.name), move))
        elif (hasattr(value, "to") or hasattr(value, "pin_memory")) and hasattr(value, "__dict__"):
            value = copy(value)  # This is the user's own class of batches.
            vars(value).update(self._map_tensors(vars(value), move))
        return value


def _after_copy(batches: Iterable[Any], pending: _PendingCopy | None) -> Iterator[Any]:
    """Yield the batches in the consumer's thread, after making its current stream wait for their copy."""
    waiting_stream = None
    for batch in batches:
        if pending is not None:
            stream = torch.cuda.current_stream(pending.device)
            if waiting_stream is None or waiting_stream != stream:
                stream.wait_event(pending.done)
                for tensor in pending.tensors:  # Otherwise the allocator could reuse their memory too early.
                    tensor.record_stream(stream)
                waiting_stream = stream
        yield batch
