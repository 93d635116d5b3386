"""Batch: padded columns, with their lengths and ids."""

from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from shardio.errors import UsageError, listing
from shardio.format.chunk import Array, ranges
from shardio.plan.options import PadTo, widen

# The rows of a batch's facts. Each list column has one of lengths, and in a packed batch the examples' cells follow.
_IDS, _FILLER, _SOURCE, _LENGTHS = range(4)


class Form(NamedTuple):
    """What the batches of a group have in common."""

    names: tuple[str, ...]
    lists: tuple[str, ...]  # the columns that have lengths
    main: str | None
    batch_first: bool
    pad_to: PadTo
    has_ids: bool
    masks_fillers: bool
    pack_to: int | None


class NoColumnError(UsageError, KeyError):
    """A KeyError too, as users of `batch[name]` expect."""

    __str__ = UsageError.__str__


class Batch:
    """Index it by column, unpack it for its columns in order, or pass it on as `**batch`.

    It is not a Mapping, which would have to iterate over names; and frameworks would move its lengths off the CPU.
    """

    __slots__ = ("_facts", "_form", "_mask", "_rows", "_values")

    def __init__(self, values: tuple[Any, ...], form: Form, facts: Array | Tensor, rows: slice) -> None:
        self._values = values
        self._form = form
        self._facts = facts  # [fact, row], shared with other batches and cut only on demand, which is cheaper
        self._rows = rows
        self._mask: Tensor | None = None

    def __getitem__(self, name: str) -> Any:
        try:
            return self._values[self._form.names.index(name)]
        except ValueError:
            raise NoColumnError(f"the batch has no column {name!r}; it has {listing(self.keys(), 40)}") from None

    def __setitem__(self, name: str, value: Any) -> None:
        columns = {**self.to_dict(), name: value}
        self._values, self._form = tuple(columns.values()), self._form._replace(names=tuple(columns))
        self._mask = None

    def __contains__(self, name: object) -> bool:
        return name in self._form.names

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        """The number of columns. The number of rows is `size`."""
        return len(self._values)

    def __repr__(self) -> str:
        shapes = (f"{n}={list(v.shape) if isinstance(v, Tensor) else type(v).__name__}" for n, v in self.items())
        return f"Batch({', '.join(shapes)})"

    def keys(self) -> KeysView[str]:
        return self.to_dict().keys()

    def items(self) -> ItemsView[str, Any]:
        return self.to_dict().items()

    def to_dict(self) -> dict[str, Any]:
        """The columns, as a plain dict."""
        return dict(zip(self._form.names, self._values, strict=True))

    @property
    def size(self) -> int:
        """The number of examples: one for each row, unless the rows are packed."""
        return int(self._rows.stop - self._rows.start)

    @property
    def ids(self) -> Tensor | None:
        """Each row's stored position, on the CPU. None for a batch of plain dicts."""
        return self._fact(_IDS) if self._form.has_ids else None

    @property
    def filler(self) -> Tensor:
        """Which rows are repeats that keep the ranks in step, on the CPU."""
        return self._fact(_FILLER).bool()

    @property
    def source(self) -> Tensor:
        """Which dataset of a mixture each row is from, counted from 0, on the CPU."""
        return self._fact(_SOURCE)

    @property
    def lengths(self) -> Tensor:
        """Each row's number of tokens: int64, and always on the CPU."""
        return self.lengths_of(self._form.main)

    def lengths_of(self, column: str | None) -> Tensor:
        """Each row's length in any list column."""
        lists = self._form.lists
        if column is None or column not in lists:
            asked = "" if column is None else f" for {column!r}"
            raise UsageError(f"the batch has no lengths{asked}; its list columns are {listing(lists)}")
        return self._fact(_LENGTHS + lists.index(column))

    @property
    def mask(self) -> Tensor:
        """True at real tokens, in the layout and on the device of the columns. In evaluation a filler has none."""
        if self._mask is None:
            form, lengths = self._form, self.lengths
            if form.masks_fillers:
                lengths = lengths * ~self.filler
            if form.pack_to:
                self._mask = self._by_token((lengths > 0).numpy().repeat(self.lengths))
                return self._mask
            main = self[form.main or ""]
            if isinstance(main, Tensor):
                width = main.shape[form.batch_first]
            else:
                width = int(widen(self.lengths.numpy(), form.pad_to).max())
            time, lengths = torch.arange(width, device=self._device), lengths.to(self._device, non_blocking=True)
            self._mask = time < lengths[:, None] if form.batch_first else time[:, None] < lengths
        return self._mask

    @property
    def position_ids(self) -> Tensor:
        """Each token's place in its example, and 0 at padding; laid out and placed like `mask`."""
        lengths = self.lengths.numpy()
        return self._by_token(ranges(np.zeros_like(lengths), lengths))

    @property
    def segment_ids(self) -> Tensor:
        """Each token's example, counted from 1 through the batch, and 0 at padding; laid out and placed like `mask`."""
        return self._by_token(np.arange(1, self.size + 1).repeat(self.lengths))

    @property
    def cu_seqlens(self) -> Tensor:
        """0 and the running sum of `lengths`: int32 and on the columns' device, as attention kernels want it."""
        return torch.from_numpy(np.append(0, self.lengths.numpy().cumsum())).int().to(self._device, non_blocking=True)

    def attention_bias(self, *, causal: bool, dtype: torch.dtype = torch.float32) -> Tensor:
        """[rows, 1, time, time], to add to attention scores: a token then sees its own example alone.

        It takes the place of a model's own mask, so a decoder needs `causal`. Some models misread a mask of bools.
        """
        segments = self.segment_ids if self._form.batch_first else self.segment_ids.T
        allowed = segments[:, None, :, None] == segments[:, None, None, :]
        hidden = torch.full(allowed.shape, torch.finfo(dtype).min, dtype=dtype, device=allowed.device)
        return hidden.masked_fill_(allowed.tril() if causal else allowed, 0)

    def pack(self, column: str | Tensor | None = None) -> PackedSequence:
        """Pack a column, the token column by default, or a tensor laid out like it, such as its embeddings.

        The rows may be in any order: an RNN's outputs, unpacked, come back in the batch's.
        """
        if self._form.pack_to:
            raise UsageError("a PackedSequence needs a row for each example, so it cannot go with pack_to")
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
        return self._changed(lambda tensor: tensor.to(device, non_blocking=non_blocking), None)

    def pin_memory(self) -> "Batch":
        """A batch with its columns and lengths in pinned memory, or this one where there is no GPU."""
        return self._changed(Tensor.pin_memory, Tensor.pin_memory) if can_pin() else self

    def __copy__(self) -> "Batch":
        return Batch(self._values, self._form, self._facts, self._rows)

    def __reduce__(self) -> tuple[Any, ...]:
        # A tensor leaves a worker through shared memory, at a millisecond and a descriptor each. Arrays use the pipe.
        plain = [isinstance(v, Tensor) and v.is_cpu and v.dtype in _PLAIN and not v.requires_grad for v in self]
        values = [value.numpy() if is_plain else value for value, is_plain in zip(self, plain, strict=True)]
        return _rebuild, (values, plain, self._form, np.asarray(self._facts)[:, self._rows])

    @property
    def _device(self) -> torch.device:
        return next((value.device for value in self if isinstance(value, Tensor)), torch.device("cpu"))

    def _by_token(self, values: Array) -> Tensor:
        """One value for each token, example after example, put where the tokens are."""
        if width := self._form.pack_to:
            cells = self._fact(-1).numpy()
            height = self[self._form.main or ""].shape[not self._form.batch_first]
        else:
            height, width = self.mask.shape[:: 1 if self._form.batch_first else -1]
            cells = np.arange(height) * width
        grid = np.zeros((height, width), values.dtype)
        grid.ravel()[ranges(cells, self.lengths.numpy())] = values
        return torch.from_numpy(grid if self._form.batch_first else grid.T.copy()).to(self._device, non_blocking=True)

    def _changed(self, column: Callable[[Tensor], Tensor], facts: Callable[[Tensor], Tensor] | None) -> "Batch":
        values = tuple(column(value) if isinstance(value, Tensor) else value for value in self)
        if facts is None:
            return Batch(values, self._form, self._facts, self._rows)
        own = torch.as_tensor(self._facts[:, self._rows]).contiguous()
        return Batch(values, self._form, facts(own), slice(0, self.size))

    def _fact(self, which: int) -> Tensor:
        fact = self._facts[which, self._rows]
        return fact if isinstance(fact, Tensor) else torch.from_numpy(fact)


_PLAIN = (torch.int64, torch.float32, torch.bool)


def stack_facts(size: int, ids: Any, filler: Any, sources: Any, lengths: Iterable[Array]) -> Array:
    """What a Batch knows of each example besides its columns."""
    given = [ids, filler, sources, *lengths]
    facts = np.empty((len(given), size), np.int64)
    for row, values in enumerate(given):
        facts[row] = values
    return facts


def _rebuild(values: list[Any], plain: list[bool], form: Form, facts: Array) -> Batch:
    tensors = (torch.from_numpy(value) if is_plain else value for value, is_plain in zip(values, plain, strict=True))
    return Batch(tuple(tensors), form, facts, slice(0, facts.shape[1]))


def can_pin() -> bool:
    return torch.cuda.is_available()
