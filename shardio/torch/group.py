"""Several batches in shared buffers. They are padded, pinned and copied together, and cut apart on delivery."""

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.nn.utils.rnn import PackedSequence

from shardio.format.chunk import Array
from shardio.read.padding import Padded
from shardio.torch.batch import Batch, Form

Change = Callable[[Tensor], Tensor]


class Group:
    """Batches that `Collate` made."""

    def __init__(self, columns: dict[str, Padded], facts: Array, sizes: Array, form: Form) -> None:
        self._columns, self._form, self._sizes = columns, form, sizes
        self._facts: Array | Tensor = facts
        self._bounds = [0, *sizes.cumsum().tolist()]

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: int) -> Batch:
        columns = {}
        for name, (data, bounds, shapes) in self._columns.items():
            value = data[bounds[index] : bounds[index + 1]]
            if shapes is not None:
                value = value.reshape(shapes[index])
            if type(value) is np.ndarray:
                value = from_numpy(value)
            elif type(value) is Tensor:
                value = value.data  # its own version counter: changing one batch must not fail another's backward
            columns[name] = value
        return Batch(columns, self._facts[:, self._bounds[index] : self._bounds[index + 1]], self._form)

    def change(self, column: Change, facts: Change | None) -> None:
        for name, padded in self._columns.items():
            if not isinstance(padded.data, list):
                self._columns[name] = padded._replace(data=column(torch.as_tensor(padded.data)))
        if facts:
            self._facts = facts(torch.as_tensor(self._facts))


class Custom:
    """One batch of any shape, from a user's own collate function."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> Any:
        return self._batch

    def change(self, column: Change, facts: Change | None) -> None:
        self._batch = _map_tensors(self._batch, column)


def _map_tensors(value: Any, change: Change) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Batch):
        return value.map(change)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        return PackedSequence(change(value.data), value.batch_sizes, *_map_tensors(value[2:], change))
    if isinstance(value, Mapping):
        changed = copy(value) if isinstance(value, MutableMapping) else {}
        changed.update({key: _map_tensors(item, change) for key, item in value.items()})
        return changed
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([_map_tensors(item, change) for item in value])
    if is_dataclass(value) and not isinstance(value, type):
        value = copy(value)
        for field in fields(value):
            object.__setattr__(value, field.name, _map_tensors(getattr(value, field.name), change))
    return value
