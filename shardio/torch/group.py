"""Batches on their way to the consumer. Those that share buffers are padded, pinned and copied together."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from copy import copy
from dataclasses import fields, is_dataclass
from itertools import chain, pairwise, repeat, starmap
from math import prod
from operator import attrgetter, getitem
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from shardio.format.chunk import Array
from shardio.read.padding import Padded
from shardio.torch.batch import Batch, Form

_WIDEN = 1 << 16  # values; they stay in the cache, and are all the memory that a kept batch holds on to
Change = Callable[[Tensor], Tensor]


class Group:
    """Many batches from the tuned path. Iterating cuts them apart, with C-level iterators: this is the hot loop."""

    def __init__(self, columns: list[Padded], facts: Array, sizes: Array, form: Form) -> None:
        self._columns, self._form = columns, form
        self._facts: Array | Tensor = facts
        self._bounds = [0, *sizes.cumsum().tolist()]

    def __iter__(self) -> Iterator[Batch]:
        values = zip(*map(_cut, self._columns), strict=True) if self._columns else repeat(())
        return map(Batch, values, repeat(self._form), repeat(self._facts), map(slice, self._bounds, self._bounds[1:]))

    def change(self, column: Change, facts: Change | None) -> None:
        for index, padded in enumerate(self._columns):
            if not isinstance(padded.data, list):
                self._columns[index] = padded._replace(data=column(torch.from_numpy(padded.data.astype(padded.dtype))))
        if facts:
            self._facts = facts(torch.as_tensor(self._facts))


def _cut(column: Padded) -> Iterator[Any]:
    data, _, bounds, shape = column
    if isinstance(data, np.ndarray):
        return map(torch.from_numpy, chain.from_iterable(_widened(column)))
    pieces = map(getitem, repeat(data), starmap(slice, pairwise(bounds.tolist())))
    if isinstance(data, list):
        return pieces
    # `.data` has a version counter of its own: changing one batch in place must not fail another's backward pass.
    return map(attrgetter("data"), map(type(data).view, pieces, zip(*shape, strict=True)))


def _widened(column: Padded) -> Iterator[Iterator[Array]]:
    data, dtype, bounds, shape = column
    item = prod(data.shape[1:])
    firsts = np.unique(bounds[:-1] * item // _WIDEN, return_index=True)[1]
    for first, last in pairwise([*firsts.tolist(), len(bounds) - 1]):
        wide = data[bounds[first] : bounds[last]].astype(dtype)
        offsets = (bounds[first:last] - bounds[first]) * (item * wide.itemsize)
        shapes = zip(*(axis[first:last] for axis in shape), strict=True)
        yield map(np.ndarray, shapes, repeat(wide.dtype), repeat(wide), offsets.tolist())


class Single:
    """One batch of any shape, as a collate function gave it."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __iter__(self) -> Iterator[Any]:
        return iter((self._batch,))

    def change(self, column: Change, facts: Change | None) -> None:
        self._batch = _map_tensors(self._batch, column, facts)


def _map_tensors(value: Any, change: Change, facts: Change | None) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Batch):
        return value._changed(change, facts)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        return PackedSequence(change(value.data), value.batch_sizes, *_map_tensors(value[2:], change, facts))
    if isinstance(value, Mapping):
        changed = copy(value) if isinstance(value, MutableMapping) else {}
        changed.update({key: _map_tensors(item, change, facts) for key, item in value.items()})
        return changed
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([_map_tensors(item, change, facts) for item in value])
    if is_dataclass(value) and not isinstance(value, type):
        value = copy(value)
        for field in fields(value):
            object.__setattr__(value, field.name, _map_tensors(getattr(value, field.name), change, facts))
    elif (hasattr(value, "to") or hasattr(value, "pin_memory")) and hasattr(value, "__dict__"):  # a class of batches
        value = copy(value)
        vars(value).update(_map_tensors(vars(value), change, facts))
    return value
