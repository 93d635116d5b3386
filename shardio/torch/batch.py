"""Batch: padded columns, with their lengths and ids."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from shardio.errors import UsageError, listing
from shardio.format.chunk import Array
from shardio.plan.options import PadTo, widen

IDS, FILLER = 0, 1  # the first rows of a batch's `facts`; the lengths of its list columns follow


class Form(NamedTuple):
    """What the batches of a group have in common."""

    length_rows: Mapping[str, int]
    main: str | None
    batch_first: bool
    pad_to: PadTo
    has_ids: bool
    masks_fillers: bool


class NoColumnError(UsageError, KeyError):
    """A KeyError too, as users of `batch[name]` expect."""

    __str__ = UsageError.__str__


class Batch:
    """Index it by column, unpack it for its columns in order, or pass it on as `**batch`.

    It is not a Mapping, which would have to iterate over names; and frameworks would move its lengths off the CPU.
    """

    __slots__ = ("_columns", "_facts", "_form", "_mask")

    def __init__(self, columns: dict[str, Any], facts: Array | Tensor, form: Form) -> None:
        self._columns = columns
        self._facts = facts  # [fact, row]; one array, so that a batch is cheap to cut out and to send
        self._form = form
        self._mask: Tensor | None = None

    def __getitem__(self, name: str) -> Any:
        try:
            return self._columns[name]
        except KeyError:
            raise NoColumnError(f"the batch has no column {name!r}; it has {listing(self._columns, 40)}") from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._columns[name] = value

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[Any]:
        return iter(self._columns.values())

    def __len__(self) -> int:
        """The number of columns. The number of rows is `size`."""
        return len(self._columns)

    def __repr__(self) -> str:
        shapes = (f"{n}={list(v.shape) if isinstance(v, Tensor) else type(v).__name__}" for n, v in self.items())
        return f"Batch({', '.join(shapes)})"

    def keys(self) -> KeysView[str]:
        return self._columns.keys()

    def items(self) -> ItemsView[str, Any]:
        return self._columns.items()

    def to_dict(self) -> dict[str, Any]:
        """The columns, as a plain dict."""
        return dict(self._columns)

    @property
    def size(self) -> int:
        """The number of rows."""
        return self._facts.shape[1]

    @property
    def ids(self) -> Tensor | None:
        """Each row's stored position, on the CPU. None for a batch of plain dicts."""
        return self._fact(IDS) if self._form.has_ids else None

    @property
    def filler(self) -> Tensor:
        """Which rows are repeats that keep the ranks in step, on the CPU."""
        return self._fact(FILLER).bool()

    @property
    def lengths(self) -> Tensor:
        """Each row's number of tokens: int64, and always on the CPU."""
        return self.lengths_of(self._form.main)

    def lengths_of(self, column: str | None) -> Tensor:
        """Each row's length in any list column."""
        rows = self._form.length_rows
        if column is None or column not in rows:
            asked = "" if column is None else f" for {column!r}"
            raise UsageError(f"the batch has no lengths{asked}; its list columns are {listing(rows)}")
        return self._fact(rows[column])

    @property
    def mask(self) -> Tensor:
        """True at real tokens, in the layout and on the device of the columns. In evaluation a filler has none."""
        if self._mask is None:
            form, lengths = self._form, self.lengths
            main = self._columns[form.main or ""]
            if isinstance(main, Tensor):
                width = main.shape[form.batch_first]
            else:
                width = int(widen(lengths.numpy(), form.pad_to).max())
            if form.masks_fillers:
                lengths = lengths * ~self.filler
            device = next((value.device for value in self if isinstance(value, Tensor)), lengths.device)
            time, lengths = torch.arange(width, device=device), lengths.to(device, non_blocking=True)
            self._mask = time < lengths[:, None] if form.batch_first else time[:, None] < lengths
        return self._mask

    def pack(self, column: str | Tensor | None = None) -> PackedSequence:
        """Pack a column, the token column by default, or a tensor laid out like it, such as its embeddings.

        The rows may be in any order: an RNN's outputs, unpacked, come back in the batch's.
        """
        name = column if isinstance(column, str) else self._form.main
        lengths, order = self.lengths_of(name).sort(descending=True, stable=True)
        data = column if isinstance(column, Tensor) else self[name or ""]
        if not isinstance(data, Tensor):
            raise UsageError(f"column {name!r} is not a tensor, so it cannot be packed")
        if not lengths[-1]:
            row = int(order[-1])
            which = f"row {row}" if self.ids is None else f"example {int(self.ids[row])}"
            raise UsageError(f"{which} is empty in {name!r}, and a PackedSequence cannot hold an empty row")
        batch_first = self._form.batch_first
        order = order.to(data.device, non_blocking=True)
        packed = pack_padded_sequence(data.index_select(0 if batch_first else 1, order), lengths, batch_first)
        return PackedSequence(packed.data, packed.batch_sizes, order)

    def to(self, device: torch.device | str | int | None, non_blocking: bool = False) -> "Batch":
        """A batch with its columns on a device. Lengths and ids stay on the CPU."""
        if isinstance(device, torch.dtype):
            raise UsageError("Batch.to takes a device; a dtype would spoil the ids, so convert one column instead")
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """A batch with its columns and lengths in pinned memory, or this one where there is no GPU."""
        if not can_pin():
            return self
        pinned = self.map(Tensor.pin_memory)
        pinned._facts = torch.as_tensor(self._facts).pin_memory()
        return pinned

    def map(self, function: Callable[[Tensor], Any]) -> "Batch":
        """A batch with a function applied to each column that is a tensor."""
        columns = {name: function(value) if isinstance(value, Tensor) else value for name, value in self.items()}
        return Batch(columns, self._facts, self._form)

    def __copy__(self) -> "Batch":
        return Batch(self.to_dict(), self._facts, self._form)

    def __reduce__(self) -> tuple[Any, ...]:
        # A tensor leaves a worker through shared memory, at a millisecond and a descriptor each. Arrays use the pipe.
        columns, arrays = self.to_dict(), []
        for name, value in self.items():
            if isinstance(value, Tensor) and value.is_cpu and value.dtype in _PLAIN and not value.requires_grad:
                columns[name] = value.numpy()
                arrays.append(name)
        return _rebuild, (columns, arrays, np.asarray(self._facts), self._form)

    def _fact(self, row: int) -> Tensor:
        fact = self._facts[row]
        return fact if isinstance(fact, Tensor) else torch.from_numpy(fact)


_PLAIN = (torch.int64, torch.float32, torch.bool)


def _rebuild(columns: dict[str, Any], arrays: list[str], facts: Array, form: Form) -> Batch:
    for name in arrays:
        columns[name] = torch.from_numpy(columns[name])
    return Batch(columns, facts, form)


def can_pin() -> bool:
    return torch.cuda.is_available()
