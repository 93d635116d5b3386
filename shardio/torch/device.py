"""The transfer stage: pins batches and copies them to a device.

A copy to a CUDA device is begun in the background, on a side stream. Every other copy is made in the consumer's thread
and is waited for, because on Apple's GPUs a copy that is not waited for may read freed memory, and work from two
threads may end the process.
"""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from shardio.errors import ShardWarning, UsageError
from shardio.format.chunk import Array
from shardio.read.pad import PaddedBatches, PaddedColumn
from shardio.torch.batch import Batch, BatchSpec, cut_batches, has_numpy_form, map_columns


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


@cache
def _side_stream(gpu: int) -> torch.cuda.Stream:
    """Return a GPU's one stream for copies. The allocator keeps memory for each stream, so new ones would add up."""
    return torch.cuda.Stream(gpu)


class _PendingCopy(NamedTuple):
    """Tensors whose copy to a GPU may still be running, and the event that marks its end."""

    tensors: list[Tensor]
    done: torch.cuda.Event
    device: torch.device


class DeviceTransfer:
    """Moves the batches of one pass. It is made in the consumer's thread, and may be called in another.

    Each of its methods returns an iterator, whose own work is done in the thread that takes the batches from it.
    """

    def __init__(self, device: torch.device | None, pin: bool) -> None:
        self._device = device
        self._pin = pin
        self._consumer = threading.current_thread()
        self._gpu: int | None = None
        self._stream: torch.cuda.Stream | None = None
        if device is not None and device.type == "cuda":
            self._gpu = torch.cuda.current_device() if device.index is None else device.index
            self._device = torch.device("cuda", self._gpu)
            self._stream = _side_stream(self._gpu)
        elif pin:
            self._gpu = torch.cuda.current_device()

    def send_padded(self, padded: PaddedBatches, spec: BatchSpec) -> Iterator[Batch]:
        """Move many batches with one copy for each column, and return an iterator over them."""
        copies: list[Tensor] = []
        with self._on_side_stream():
            tensors = {
                name: self._begin_copy(self._pad(column, len(padded.sizes)), copies)
                for name, column in padded.columns.items()
                if not isinstance(column.values, list)
            }
        pending = self._mark_end_of(copies)

        def batches() -> Iterator[Batch]:
            moved = {name: self._finish_copy(tensor) for name, tensor in tensors.items()}
            yield from cut_batches(padded, spec._replace(is_pinned=self._pin), moved)

        return _after_copy(batches(), pending)

    def send_batch(self, batch: Any) -> Iterator[Any]:
        """Move one batch of any type, and return an iterator over just that batch."""
        copies: list[Tensor] = []
        with self._on_side_stream():
            if self._pin:
                batch = _map_tensors(batch, _copy_to_pinned, "pin_memory", _call_pin_memory)
            if self._stream is not None:
                batch = _map_tensors(batch, lambda tensor: self._begin_copy(tensor, copies), "to", lambda own: own)
        return map(self._finish_batch, _after_copy([batch], self._mark_end_of(copies)))

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """Select the GPU and its side stream, if there are any. Neither must make a context on another GPU."""
        with ExitStack() as selected:
            if self._gpu is not None:
                if threading.current_thread() is not self._consumer:  # A new thread starts on GPU 0.
                    torch.cuda.set_device(self._gpu)
                selected.enter_context(torch.cuda.device(self._gpu))
            if self._stream is not None:
                selected.enter_context(torch.cuda.stream(self._stream))
            yield

    def _pad(self, column: PaddedColumn, batches: int) -> Tensor:
        """Pad a column, straight into pinned memory if that is wanted."""
        if not self._pin:
            return torch.from_numpy(column.cells(0, batches))
        dtype = torch.from_numpy(np.empty(0, column.field.dtype)).dtype
        pinned = _new_pinned((column.bounds[-1], *column.values.shape[1:]), dtype)
        out: Array = pinned.numpy()
        column.cells(0, batches, out)
        return pinned

    def _begin_copy(self, tensor: Tensor, copies: list[Tensor]) -> Tensor:
        """Copy a tensor if the device is a CUDA one, and add the result to `copies`."""
        if self._stream is None:
            return tensor
        # Without pinning, the tensor may be a buffer that its owner is about to reuse, so the copy must end first.
        copies.append(tensor.to(self._device, non_blocking=self._pin))
        return copies[-1]

    def _mark_end_of(self, copies: list[Tensor]) -> _PendingCopy | None:
        return None if self._stream is None else _PendingCopy(copies, self._stream.record_event(), self._stream.device)

    def _finish_copy(self, tensor: Tensor) -> Tensor:
        """Copy a tensor if the device is any other. This runs in the consumer's thread."""
        return tensor if self._device is None or self._stream is not None else tensor.to(self._device)

    def _finish_batch(self, batch: Any) -> Any:
        return batch if self._device is None else _map_tensors(batch, self._finish_copy, "to", self._call_to)

    def _call_to(self, own: Any) -> Any:
        """Let an object of the user's move itself. It does so on the consumer's stream, where any tensor is safe."""
        is_async = self._stream is not None and "non_blocking" in inspect.signature(own.to).parameters
        moved = own.to(self._device, non_blocking=True) if is_async else own.to(self._device)
        return own if moved is None else moved


def _new_pinned(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return a new pinned buffer. Reusing one could overwrite a running copy, or a batch that was kept."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)  # The default device may be another.


def _copy_to_pinned(tensor: Tensor) -> Tensor:
    """Copy a tensor to pinned memory, even if it is pinned already, since its owner may be about to reuse it."""
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor
    pinned = _new_pinned(tuple(tensor.shape), tensor.dtype)
    if not has_numpy_form(tensor):
        return pinned.copy_(tensor)
    np.copyto(pinned.numpy(), tensor.numpy())  # torch's own copy would start a team of OpenMP threads in this thread.
    return pinned


def _call_pin_memory(own: Any) -> Any:
    pinned = own.pin_memory()
    return own if pinned is None else pinned


def _map_tensors(
    value: Any, function: Callable[[Tensor], Tensor], method: Literal["pin_memory", "to"], on_own: Callable[[Any], Any]
) -> Any:
    """Return a copy of any nest of containers, with a function applied to each tensor in it.

    An object whose class has a `method` of its own for this job goes to `on_own` instead.
    """

    def convert(item: Any) -> Any:
        return _map_tensors(item, function, method, on_own)

    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Batch):
        return map_columns(value, function, pins=method == "pin_memory")
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        return PackedSequence(function(value.data), value.batch_sizes, *convert(value[2:]))
    if hasattr(type(value), method):
        return on_own(value)
    if isinstance(value, Mapping):
        changed = copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():  # A Counter's `update` would add the items to themselves.
            changed[key] = convert(item)
        return changed
    if isinstance(value, list | tuple):
        rebuild = getattr(value, "_make", type(value))  # A named tuple is built by its `_make`.
        return rebuild(list(map(convert, value)))
    if is_dataclass(value) and not isinstance(value, type):
        value = copy(value)
        for field in fields(value):
            object.__setattr__(value, field.name, convert(getattr(value, field.name)))
    elif (hasattr(value, "to") or hasattr(value, "pin_memory")) and hasattr(value, "__dict__"):
        value = copy(value)  # This is the user's own class of batches, and it has only the other of the two methods.
        vars(value).update(convert(vars(value)))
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
