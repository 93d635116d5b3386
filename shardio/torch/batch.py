"""Batch, and the cutting of padded columns into batches of tensors."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils.dlpack import from_dlpack

from shardio.errors import NoColumnError, UsageError, listing
from shardio.format.chunk import Array, bounds_of, group_by_size
from shardio.kernels import cut_into_views, ranges
from shardio.plan.options import PadTo, padded_widths
from shardio.read.pad import PaddedBatches, PaddedColumn, RowMetadata
from shardio.read.window import Origins

# A column's batches are padded into one buffer until it has this many values, so that they stay in the CPU's cache.
# A batch that is kept holds on to that buffer and no other.
_VALUES_PER_BUFFER = 1 << 15
_NO_DEFAULT = object()
_NUMPY_DTYPES = (torch.int64, torch.int32, torch.float32, torch.bool)


class BatchSpec(NamedTuple):
    """The column names and padding options that are shared by all batches that were padded together."""

    names: tuple[str, ...]
    length_column: str | None
    batch_first: bool
    pad_to: PadTo
    pack_to: int | None
    has_ids: bool
    masks_fillers: bool
    has_several_lengths: bool  # Whether the dataset has several length columns, such as the sides of a translation.
    is_pinned: bool = False


class Batch:
    """The padded columns of some examples, with their lengths and ids. `Collate` and `Loader` return these.

    Index it by column, unpack it for its columns in order, or pass it on as `**batch`. It is not a Mapping, because
    iterating over a Mapping gives the names, and because frameworks would move a Mapping's lengths off the CPU.

    Example:
        >>> from shardio import Loader, ShardDataset
        >>> batch = next(iter(Loader(ShardDataset("out/", columns=["token", "tag"], batch_size=4))))
        >>> token, tag = batch
        >>> batch.size, batch["token"].shape == batch.mask.shape
        (4, True)
    """

    __slots__ = ("_mask", "_metadata", "_number", "_spec", "_values")

    def __init__(self, values: tuple[Any, ...], spec: BatchSpec, metadata: RowMetadata, number: int) -> None:
        self._values = values
        self._spec = spec
        # The metadata is shared with neighbouring batches. This batch's rows are copied out of it only on demand.
        self._metadata = metadata
        self._number = number  # Which of the metadata's batches this is.
        self._mask: Tensor | None = None

    def __getitem__(self, name: str) -> Any:
        try:
            return self._values[self._spec.names.index(name)]
        except ValueError:
            raise NoColumnError(f"the batch has no column {name!r}; it has {listing(self.keys(), 40)}") from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._set_columns({**self.to_dict(), name: value})
        self._mask = None

    def __contains__(self, name: object) -> bool:
        return name in self._spec.names

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        """Return the number of columns. The number of examples is `size`."""
        return len(self._values)

    def __repr__(self) -> str:
        return f"Batch({', '.join(f'{name}={_describe(value)}' for name, value in self.items())})"

    def get(self, name: str, default: Any = None) -> Any:
        """Return the column with this `name`, or `default` if the batch has none."""
        return self.to_dict().get(name, default)

    def pop(self, name: str, default: Any = _NO_DEFAULT) -> Any:
        """Remove the column with this `name` and return it. If the batch has none, return `default` or raise."""
        if name not in self and default is not _NO_DEFAULT:
            return default
        value = self[name]
        if name == self._spec.length_column:
            self._mask = self.mask  # It has the shape of the tokens, which later calls need.
        self._set_columns({other: column for other, column in self.items() if other != name})
        return value

    def keys(self) -> KeysView[str]:
        """Return the names of the columns."""
        return self.to_dict().keys()

    def items(self) -> ItemsView[str, Any]:
        """Return the (name, column) pairs."""
        return self.to_dict().items()

    def to_dict(self) -> dict[str, Any]:
        """Return the columns as a plain dict."""
        return dict(zip(self._spec.names, self._values, strict=True))

    @property
    def size(self) -> int:
        """The number of examples. Each has a row of its own, unless the rows are packed."""
        rows = self._rows
        return int(rows.stop - rows.start)

    @property
    def ids(self) -> Tensor | None:
        """Each example's stored position, on the CPU. It is None for a batch of plain dicts."""
        return self._copy_to_tensor(self._metadata.origins.ids) if self._spec.has_ids else None

    @property
    def filler(self) -> Tensor:
        """Which examples are repeats that only keep the ranks in step, on the CPU."""
        return self._copy_to_tensor(self._metadata.origins.is_filler, np.bool_)

    @property
    def source(self) -> Tensor:
        """Which dataset of a mixture each example is from, counted from 0, on the CPU."""
        return self._copy_to_tensor(self._metadata.origins.sources)

    @property
    def lengths(self) -> Tensor:
        """Each example's number of tokens, as int64 and always on the CPU. Changing it does not change the batch."""
        return self.lengths_of(self._spec.length_column)

    def lengths_of(self, column: str | None) -> Tensor:
        """Return each example's length in a list column, as int64 on the CPU.

        Args:
            column: The name of the column.
        """
        lengths = self._metadata.lengths
        if column is None or column not in lengths:
            asked = "" if column is None else f" for {column!r}"
            raise UsageError(f"the batch has no lengths{asked}; its list columns are {listing(lengths)}")
        return self._copy_to_tensor(lengths[column])

    @property
    def mask(self) -> Tensor:
        """True at real tokens, in the layout and on the device of the columns. In evaluation, a filler has none."""
        if self._mask is None:
            self._mask = self._make_mask()
        return self._mask

    @property
    def position_ids(self) -> Tensor:
        """Each token's place in its example, and 0 at padding. It has the shape and device of `mask`."""
        lengths = self.lengths.numpy()
        return self._scatter_to_tokens(ranges(np.zeros_like(lengths), lengths))

    @property
    def segment_ids(self) -> Tensor:
        """Each token's example, counted from 1, and 0 at padding. It has the shape and device of `mask`."""
        return self._scatter_to_tokens(np.arange(1, self.size + 1).repeat(self.lengths))

    @property
    def cu_seqlens(self) -> Tensor:
        """0 and the running sum of `lengths`, as int32 on the columns' device, which is what attention kernels take."""
        return _send(torch.from_numpy(bounds_of(self.lengths.numpy())).int(), self._device)

    def attention_bias(self, *, causal: bool, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a mask to add to attention scores, so that each token sees only its own example.

        It takes the place of the model's own mask. It is not a mask of bools, because some models misread those.

        Args:
            causal: Whether to hide later tokens too, as a decoder must.
            dtype: The type of the model's attention scores.

        Returns:
            A tensor of shape [rows, 1, time, time] on the columns' device.
        """
        segments = self.segment_ids if self._spec.batch_first else self.segment_ids.T
        allowed = segments[:, None, :, None] == segments[:, None, None, :]
        hidden = torch.full(allowed.shape, torch.finfo(dtype).min, dtype=dtype, device=allowed.device)
        return hidden.masked_fill_(allowed.tril() if causal else allowed, 0)

    def pack(self, column: str | Tensor | None = None) -> PackedSequence:
        """Pack a column for a recurrent layer. The rows may be in any order, but none may be empty.

        Args:
            column: A column's name, or a tensor that is laid out like the tokens, such as their embeddings. The default
                is the tokens.

        Returns:
            A `PackedSequence`. When the layer's output is unpacked, its rows are in the batch's order again.
        """
        if self._is_packed:
            raise UsageError("a PackedSequence needs a row for each example, so it cannot go with pack_to")
        name = column if isinstance(column, str) else self._spec.length_column
        lengths, order = self.lengths_of(name).sort(descending=True, stable=True)
        data = column if isinstance(column, Tensor) else self[name or ""]
        if not isinstance(data, Tensor):
            raise UsageError(f"column {name!r} is not a tensor, so it cannot be packed")
        if not lengths[-1]:
            row = int(order[-1])
            which = f"row {row}" if self.ids is None else f"example {int(self.ids[row])}"
            raise UsageError(f"{which} is empty in {name!r}, and a PackedSequence cannot hold an empty row")
        batch_first = self._spec.batch_first
        order = _send(order, data.device)
        packed = pack_padded_sequence(data.index_select(0 if batch_first else 1, order), lengths, batch_first)
        return PackedSequence(packed.data, packed.batch_sizes, order)

    def unpad(self, values: str | Tensor | Array, column: str | None = None) -> list[Tensor]:
        """Cut padded or packed values into one tensor for each example, without the padding.

        Args:
            values: A column's name, or a tensor or array that is laid out like the tokens, such as predictions. It may
                have further dimensions.
            column: The list column that `values` is laid out like, if that is not the tokens. With several length
                columns, it must be given.

        Returns:
            A view of `values` for each example, in the order of `ids`. Fillers are among them.
        """
        name = values if isinstance(values, str) else column
        name = name or next((own for own in self._metadata.lengths if self.get(own) is values), None)
        if name is None and self._spec.has_several_lengths:
            raise UsageError(
                "the batch has several length columns, so give unpad the one that the values follow as column"
            )
        name = name or self._spec.length_column
        lengths = self.lengths_of(name).tolist()
        data = self[values] if isinstance(values, str) else values
        if not isinstance(data, Tensor | np.ndarray):
            raise UsageError(f"unpad takes a tensor or an array, not a {type(data).__name__}")
        tensor = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
        height, width = self._grid_shape(name)
        rows = tensor if self._spec.batch_first or tensor.ndim < 2 else tensor.transpose(0, 1)
        # A recurrent layer's output is only as wide as the longest example, whatever its input was padded to.
        least_width = width if self._is_packed else max(lengths)
        if rows.ndim < 2 or len(rows) != height or not least_width <= rows.shape[1] <= width:
            shape = [height, width] if self._spec.batch_first else [width, height]
            raise UsageError(
                f"unpad got the shape {list(tensor.shape)}, but {name!r} has {shape}. "
                "If the values are laid out like another column, name that as column"
            )
        if self._metadata.packed_cells is None:
            return [row[:length] for row, length in zip(rows, lengths, strict=True)]
        cells, starts = rows.flatten(0, 1), self._metadata.packed_cells[self._rows].tolist()
        return [cells[start : start + length] for start, length in zip(starts, lengths, strict=True)]

    def to(self, device: torch.device | str | int | None, non_blocking: bool = False) -> "Batch":
        """Return a batch with its columns on a device. Lengths and ids stay on the CPU.

        Args:
            device: The device.
            non_blocking: As for `Tensor.to`. It applies only to CUDA, since on other devices it is not safe.
        """
        if isinstance(device, torch.dtype):
            raise UsageError("Batch.to takes a device; a dtype would spoil the ids, so convert one column instead")
        non_blocking = non_blocking and device is not None and torch.device(device).type == "cuda"
        return map_columns(self, lambda tensor: tensor.to(device, non_blocking=non_blocking), pins=False)

    def pin_memory(self) -> "Batch":
        """Return a batch with its columns and lengths in pinned memory, or this batch if there is no GPU."""
        return map_columns(self, Tensor.pin_memory, pins=True) if torch.cuda.is_available() else self

    def __copy__(self) -> "Batch":
        return Batch(self._values, self._spec, self._metadata, self._number)

    def __reduce__(self) -> tuple[Any, ...]:
        # A tensor would leave a worker through shared memory, which costs a millisecond and a file descriptor. An array
        # goes through the pipe. The metadata goes as one array, since each array has a cost of its own too.
        as_array = [has_numpy_form(value) for value in self]
        values = [value.numpy() if convert else value for value, convert in zip(self, as_array, strict=True)]
        lengths, packed_cells = self._metadata.lengths, self._metadata.packed_cells
        arrays = [*self._metadata.origins, *lengths.values()]
        if packed_cells is not None:
            arrays.append(packed_cells)
        table = np.array([array[self._rows] for array in arrays], np.int64)
        return _unpickle_batch, (values, as_array, self._spec._replace(is_pinned=False), tuple(lengths), table)

    @property
    def _rows(self) -> slice:
        bounds = self._metadata.bounds
        return slice(bounds[self._number], bounds[self._number + 1])

    @property
    def _device(self) -> torch.device:
        return next((value.device for value in self if isinstance(value, Tensor)), torch.device("cpu"))

    @property
    def _is_packed(self) -> bool:
        return self._metadata.packed_cells is not None

    def _set_columns(self, columns: dict[str, Any]) -> None:
        self._values = tuple(columns.values())
        self._spec = self._spec._replace(names=tuple(columns))

    def _grid_shape(self, name: str | None) -> tuple[int, int]:
        """Return the rows and the width of a list column, even if it is no tensor or has been removed."""
        spec = self._spec
        like = self.get(name or "")
        if not isinstance(like, Tensor) and name == spec.length_column:
            like = self._mask
        if not isinstance(like, Tensor) and self._is_packed:  # All the list columns of a packed batch have one shape.
            like = next((self[other] for other in self._metadata.lengths if isinstance(self.get(other), Tensor)), None)
        if not isinstance(like, Tensor):
            return self.size, int(padded_widths(self.lengths_of(name).numpy(), spec.pad_to).max())
        return (like.shape[0], like.shape[1]) if spec.batch_first else (like.shape[1], like.shape[0])

    def _copy_to_tensor(self, metadata: Array, dtype: Any = np.int64) -> Tensor:
        tensor = torch.from_numpy(metadata[self._rows].astype(dtype))
        return tensor.pin_memory() if self._spec.is_pinned else tensor

    def _make_mask(self) -> Tensor:
        spec, lengths = self._spec, self.lengths
        visible = lengths * ~self.filler if spec.masks_fillers else lengths
        if self._is_packed:
            return self._scatter_to_tokens((visible > 0).numpy().repeat(lengths))
        _, width = self._grid_shape(spec.length_column)
        time, visible = torch.arange(width, device=self._device), _send(visible, self._device)
        return time < visible[:, None] if spec.batch_first else time[:, None] < visible

    def _scatter_to_tokens(self, values: Array) -> Tensor:
        """Put one value for each token, given example after example, where the tokens are."""
        spec, packed_cells = self._spec, self._metadata.packed_cells
        height, width = self._grid_shape(spec.length_column)
        width = spec.pack_to or width
        starts = np.arange(height) * width if packed_cells is None else packed_cells[self._rows]
        grid = np.zeros((height, width), values.dtype)
        grid.ravel()[ranges(starts, self.lengths.numpy())] = values
        return _send(torch.from_numpy(grid if spec.batch_first else grid.T.copy()), self._device)


def map_columns(batch: Batch, function: Callable[[Tensor], Tensor], *, pins: bool) -> Batch:
    """Return a batch with the function applied to each tensor. If it `pins` them, the lengths come pinned too."""
    values = tuple(function(value) if isinstance(value, Tensor) else value for value in batch)
    spec = batch._spec._replace(is_pinned=True) if pins else batch._spec
    return Batch(values, spec, batch._metadata, batch._number)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return str(list(value.shape))
    return repr(value) if isinstance(value, int | float) else type(value).__name__


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a temporary tensor to a device. Only with CUDA is it safe to free one while its copy is under way."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def has_numpy_form(value: Any) -> bool:
    """Return whether this is a tensor of a usual type, of which numpy can have a view."""
    return isinstance(value, Tensor) and value.is_cpu and value.dtype in _NUMPY_DTYPES and not value.requires_grad


def _unpickle_batch(
    values: list[Any], as_array: list[bool], spec: BatchSpec, list_columns: tuple[str, ...], table: Array
) -> Batch:
    columns = (torch.from_numpy(value) if convert else value for value, convert in zip(values, as_array, strict=True))
    ids, sources, copies, is_filler, *rest = table
    lengths = dict(zip(list_columns, rest, strict=False))
    packed_cells = rest[-1] if len(rest) > len(lengths) else None
    metadata = RowMetadata((0, len(ids)), Origins(ids, sources, copies, is_filler), lengths, packed_cells)
    return Batch(tuple(columns), spec, metadata, 0)


def only_batch(padded: PaddedBatches, spec: BatchSpec) -> Batch:
    """Return the batch, if just one was padded and so nothing needs cutting."""
    values = []
    for column in padded.columns.values():
        cells = column.cells(0, 1)
        values.append(cells if isinstance(cells, list) else torch.from_numpy(cells.reshape(column.shapes[0])))
    values += [value for (value,) in padded.arguments.values()]
    return Batch(tuple(values), spec, padded.metadata, 0)


def cut_batches(padded: PaddedBatches, spec: BatchSpec, moved: Mapping[str, Tensor] | None = None) -> Iterator[Batch]:
    """Return the batches, which are made only as they are asked for. `moved` has the cells that are on a device.

    This is the inner loop of a `Loader`. It is built from `map` and `zip`, which are quicker than a loop in Python.
    """
    columns = [_cut_column(column, moved.get(name) if moved else None) for name, column in padded.columns.items()]
    columns += map(iter, padded.arguments.values())
    values = zip(*columns, strict=True) if columns else repeat(())
    return map(Batch, values, repeat(spec), repeat(padded.metadata), range(len(padded.sizes)))


def _cut_column(column: PaddedColumn, moved: Tensor | None) -> Iterator[Any]:
    if isinstance(column.values, list):
        return (column.values[start:stop] for start, stop in pairwise(column.bounds.tolist()))
    if moved is None:
        return map(from_dlpack, chain.from_iterable(_pad_in_buffers(column)))
    # `.data` has a version counter of its own, so a change to one batch cannot fail another's backward pass.
    bounds, shapes = pairwise(column.bounds.tolist()), column.shapes.tolist()
    return (moved[start:stop].view(shape).data for (start, stop), shape in zip(bounds, shapes, strict=True))


def _pad_in_buffers(column: PaddedColumn) -> Iterator[list[Any]]:
    """Pad a few batches at a time into one buffer, and yield views of those batches as DLPack capsules."""
    for first, last in group_by_size(column.shapes.prod(axis=1), _VALUES_PER_BUFFER):
        yield cut_into_views(column.cells(first, last), column.shapes[first:last])
