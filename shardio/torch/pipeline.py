"""The read path: schedule, fetch, decode, pad, transform, transfer.

`BatchPipeline.batches` puts the stages together. Each stage is lazy, and takes the results of the one before it.

    schedule   plan/schedule.py      WindowTask: the batches that this reader takes from one window
    fetch      read/fetch.py         Fetched: the same task, with its downloads under way
    decode     read/window.py        Rows: the task's examples in order, still in flat arrays
    pad        read/pad.py           PaddedBatches: the layout of thousands of batches, which are filled on demand
    transform  torch/transform.py    One batch at a time. It is skipped if the user has no code to run.
    transfer   torch/device.py       The same batches, pinned or on the device

A `transform`, or a collate function of the user's own, needs examples. The pad stage is then left to that function.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice, repeat, takewhile
from typing import Any, NamedTuple

import numpy as np

from shardio.errors import ShardWarning, UsageError
from shardio.format.chunk import Array, bounds_of, group_by_size
from shardio.format.schema import JSON, STRINGS
from shardio.plan.batching import pack_rows
from shardio.plan.layout import EpochLayout, LengthIndex
from shardio.plan.options import Batching, PadTo, PlanOptions
from shardio.plan.pieces import index_of_pieces
from shardio.plan.schedule import EpochSchedule, WindowTask
from shardio.read.budget import check_budget
from shardio.read.columns import ColumnSet
from shardio.read.fetch import BlockRequest, Fetched, fetch_ahead
from shardio.read.pad import batch_widths
from shardio.read.window import Rows, decode_rows, read_index
from shardio.torch.background import BackgroundThreads
from shardio.torch.batch import Batch, cut_batches
from shardio.torch.checkpoint import Position
from shardio.torch.collate import Collate, pad_with_options
from shardio.torch.device import DeviceTransfer
from shardio.torch.example import Example, ExampleSchema
from shardio.torch.transform import (
    BatchBuilder,
    BatchTask,
    BatchTransform,
    CollateFunction,
    Transform,
    TransformPool,
    UnpaddedBatch,
)

# A group of batches has about this many values. It may be large if the values stay in their window until the consumer
# takes each batch, and must be small if they are all copied at once.
_LARGE_GROUP_VALUES = 1 << 22
_SMALL_GROUP_VALUES = 1 << 19
# Preparing many batches and then transforming them all is quicker than alternating between the two.
_TASKS_AT_ONCE = 128
_EXAMPLES_AT_ONCE = 96  # With thousands, their lists would set off full garbage collections.
_SHORT_MEAN_LENGTH = 64
_INDEX_BYTES_PER_EXAMPLE = 48  # A decoded window also has each example's id, place, length and so on.


class BatchCounts(NamedTuple):
    """How much some batches hold, before any transform."""

    turns: Array  # The turn of each batch, in rising order.
    table: Array  # The examples, tokens and padded cells of each batch, as [batches, 3].

    def before(self, turn: int) -> Array:
        """Return the examples, tokens and cells of those batches whose turns come before this one."""
        totals: Array = self.table[: self.turns.searchsorted(turn)].sum(axis=0)
        return totals


class RowGroup(NamedTuple):
    """The rows of some batches from one window that are padded together."""

    rows: Rows
    sizes: Array  # The examples in each batch.
    counts: BatchCounts
    batch_bytes: int  # The mean size of a batch.


@dataclass(slots=True)
class BatchGroup:
    """Batches of consecutive turns. Each is made when it is taken, so threads pass a group on at little cost."""

    items: Iterable[Any]  # The batches, or in an earlier stage their tasks. They must be taken in order, and once.
    size: int  # How many there are.
    batch_bytes: int  # About how much memory each takes.
    counts: BatchCounts | None  # The counts of the `RowGroup` that begins with the first of these batches, if one does.

    def split(self, size: int) -> tuple["BatchGroup", "BatchGroup"]:
        """Return the first `size` batches and the rest."""
        items = iter(self.items)
        first = BatchGroup(islice(items, size), size, self.batch_bytes, self.counts)
        return first, BatchGroup(items, self.size - size, self.batch_bytes, None)


class BatchPipeline:
    """One dataset's data, options and transforms. It holds no position, so any number of passes can share it."""

    def __init__(
        self,
        columns: ColumnSet,
        options: PlanOptions,
        transform: Transform | None,
        batch_transform: BatchTransform | None,
    ) -> None:
        if options.budget:
            check_budget(columns, options)
        self.columns = columns
        self.options = options
        self.transform = transform
        self.batch_transform = batch_transform
        self._layouts: dict[tuple[int, Batching | None], EpochLayout] = {}
        self._resumed: tuple[object, EpochSchedule] | None = None  # This is the latest schedule that has a history.

    def __getstate__(self) -> dict[str, Any]:
        """Leave the layouts out, except under a budget, where making them again would read every length."""
        return {**vars(self), "_layouts": self._layouts if self.options.budget else {}, "_resumed": None}

    def for_collate(self, collate: CollateFunction) -> "BatchPipeline":
        """Return the pipeline to use with a collate function. A token budget must count that function's `pad_to`."""
        if not self.options.defines_batches:
            raise UsageError("to make batches, the dataset needs batch_size or max_tokens")
        pad_to = _pad_to(collate)
        if pad_to is not None and self.options.max_tokens:
            return BatchPipeline(
                self.columns, replace(self.options, pad_to=pad_to), self.transform, self.batch_transform
            )
        if isinstance(pad_to, tuple) and self.transform is None:
            source = self.columns.source
            longest = max(
                (source.find_overlong(name, pad_to[-1]).longest for name in self.columns.length_columns), default=0
            )
            if longest:
                raise UsageError(f"the longest example has {longest} tokens, but the widest of pad_to is {pad_to[-1]}")
        return self

    def layout(self, world_size: int, batching: Batching | None = None) -> EpochLayout:
        """Return the layout of the epochs that begin on this many ranks, with this size of batches or its own."""
        if (world_size, batching) not in self._layouts:
            layout = EpochLayout(self._length_index(), self.options.with_batching(batching), world_size)
            self._layouts[world_size, batching] = layout
            if layout.examples and not self.options.count_steps(layout.batches, world_size):
                warnings.warn(
                    f"drop_last leaves no batches: {layout.examples} examples do not fill one step on "
                    f"{world_size} rank(s)",
                    ShardWarning,
                    stacklevel=2,
                )
        return self._layouts[world_size, batching]

    def schedule(self, position: Position) -> EpochSchedule:
        """Return the schedule of the epoch in which a position lies."""
        key, resumed = (position.epoch, position.world_size, position.history), self._resumed
        if resumed is not None and resumed[0] == key:
            return resumed[1]
        first = position.periods[0]
        layout = self.layout(first.world_size, first.batching)
        schedule = EpochSchedule(layout, position.epoch, position.world_size, position.history, self.options)
        if position.history:  # Following a history can take as long as planning an epoch, and a pass asks repeatedly.
            self._resumed = key, schedule
        return schedule

    def count_steps(self, position: Position) -> int:
        """Return the `steps` at which a position's epoch ends."""
        if position.history:
            return self.schedule(position).steps
        return self.options.count_steps(self.layout(position.world_size).batches, position.world_size)

    def tokens_per_batch(self, world_size: int) -> float:
        """Return the mean over an epoch."""
        options = self.options
        if not options.defines_batches:
            raise UsageError("tokens_per_batch needs batch_size or max_tokens")
        layout = self.layout(world_size)
        tokens = self.columns.source.count_tokens(self.columns.length_column, options.truncate_at)
        if options.drop_last and not options.budget:
            return tokens / max(layout.examples, 1) * options.planned_batch_size
        return tokens / max(layout.batches, 1)

    def share_of_repeats(self, world_size: int) -> float:
        """Return the share of the first window's examples that are in one batch with an earlier copy of themselves."""
        schedule = self.schedule(Position(0, world_size))
        task = next(schedule.tasks(rank=0), None)
        if task is None:
            return 0.0
        index = read_index(self.columns, schedule.sample, task.blocks, self.options.split_at)
        assert index.rows is not None
        chosen = schedule.select(task, index.lengths).rows
        pieces = np.zeros_like(chosen) if index.piece_numbers is None else index.piece_numbers[chosen]
        keys = np.stack([np.arange(len(task.sizes)).repeat(task.sizes), index.rows[chosen], pieces])
        repeats = (np.diff(keys[:, np.lexsort(keys)]) == 0).all(axis=0)
        return float(repeats.sum() / len(chosen))

    def builder(self, schedule: EpochSchedule | None = None) -> BatchBuilder:
        """Return the object that makes the examples of a schedule, or any others, and runs the transforms."""
        columns, options = self.columns, self.options
        schema = ExampleSchema(
            fields=columns.fields,
            length_column=columns.length_column,
            plan=options,
            batch_size=None if options.pack_to else options.batch_size,
            vocabs=columns.vocab,
            list_only=tuple(
                name for name, field in columns.fields.items() if not (field.is_tensor or field.type.is_list)
            ),
            length_columns=columns.length_columns,
            largest_batch=schedule.layout.largest_batch if schedule and options.pack_to else 0,
        )
        dataset_names = tuple(store.folder.label for store in columns.source.stores)
        return BatchBuilder(schema, dataset_names, self.transform, self.batch_transform)

    def runs_user_code(self, collate: CollateFunction) -> bool:
        """Return whether batches need the transform stage."""
        return self._needs_examples(collate) or self.batch_transform is not None

    def batches(
        self,
        schedule: EpochSchedule,
        tasks: Iterable[WindowTask],
        collate: CollateFunction,
        *,
        threads: BackgroundThreads | None = None,
        pool: TransformPool | None = None,
        transfer: DeviceTransfer | None = None,
    ) -> Iterator[BatchGroup]:
        """Carry out a reader's tasks, and yield their batches in groups.

        Args:
            schedule: The schedule that gave the tasks.
            tasks: The tasks, in the order of their first turns.
            collate: The collate function.
            threads: Threads that decode windows ahead. Without them, everything runs in the calling thread.
            pool: The workers for the transform stage.
            transfer: Pins the batches or copies them to a device.
        """
        builder = self.builder(schedule)
        runs_user_code = self.runs_user_code(collate)
        is_copied_early = runs_user_code or transfer is not None

        def pad(group: RowGroup) -> Iterator[Any]:
            if self._needs_examples(collate):
                return _batch_tasks(group, _cut_columns(group), schedule.epoch)
            assert isinstance(collate, Collate)
            padded, spec = pad_with_options(collate, group.rows, group.sizes, self.columns.fields, builder.schema)
            if runs_user_code:
                return _batch_tasks(group, cut_batches(padded, spec), schedule.epoch)
            return transfer.send_padded(padded, spec) if transfer else cut_batches(padded, spec)

        fetched = self._fetch(schedule, tasks)
        windows = _decode_ahead(fetched, partial(self._decode, schedule, collate, is_copied_early), threads)
        groups = _interleave(windows, pad)
        if not runs_user_code:
            return groups
        return _transform(groups, pool or TransformPool(builder, collate, workers=0, processes=False), transfer)

    def examples(self, schedule: EpochSchedule, tasks: Iterable[WindowTask]) -> Iterator[list[Example]]:
        """Carry out a reader's tasks, and yield each planned batch as a list of examples."""
        builder = self.builder(schedule)
        fetched = self._fetch(schedule, tasks)
        windows = _decode_ahead(fetched, partial(self._decode, schedule, None, True), threads=None)
        for group in _interleave(windows, partial(_make_examples, builder, schedule.epoch)):
            yield from group.items

    def _needs_examples(self, collate: CollateFunction) -> bool:
        """Return whether the examples must be made, because the batches cannot be padded straight from the window."""
        if type(collate) is not Collate or self.transform:
            return True
        fields = self.columns.fields
        return any(name in collate.vocab and field.type in (STRINGS, JSON) for name, field in fields.items())

    def _length_index(self) -> LengthIndex:
        index, split_at = self.columns.length_index(), self.options.split_at
        return index if split_at is None else index_of_pieces(index, split_at)

    def _fetch(self, schedule: EpochSchedule, tasks: Iterable[WindowTask]) -> Iterator[Fetched[WindowTask]]:
        def requests(task: WindowTask) -> list[BlockRequest]:
            stored = self.columns.source.stored_blocks(schedule.sample, task.blocks)
            return [BlockRequest(run.store, run.blocks, self.columns.stored_names[run.store]) for run in stored]

        return _with_early_first_batch(fetch_ahead(tasks, requests))

    def _decode(
        self, schedule: EpochSchedule, collate: CollateFunction | None, is_copied_early: bool, task: WindowTask
    ) -> list[RowGroup]:
        """Decode a task's examples, and divide its batches into groups.

        `is_copied_early` says that the values leave the window before the consumer asks for them, a group at a time.
        """
        index = read_index(self.columns, schedule.sample, task.blocks, self.options.split_at)
        selection = schedule.select(task, index.lengths)
        rows = decode_rows(self.columns, index, selection.rows, self.options, task.is_filler)
        if collate is not None and not self._needs_examples(collate) and _has_short_rows(rows):
            rows = rows.compact()

        sizes, pack_to = task.sizes, self.options.pack_to
        bounds = bounds_of(sizes)
        tokens = np.add.reduceat(selection.lengths, bounds[:-1])
        is_flattened = isinstance(collate, Collate) and collate.flatten
        if is_flattened:
            cells = tokens
        elif pack_to and self.options.drop_last and isinstance(collate, Collate) and collate.causal:
            cells = np.full(len(sizes), self.options.budget)
        elif pack_to:
            cells = pack_rows(selection.lengths, sizes, pack_to)[1] * pack_to
        else:
            cells = sizes * batch_widths(selection.lengths, sizes, _pad_to(collate))
        values = _count_values(rows, sizes, cells if pack_to or is_flattened else None)
        # The stored bytes stand in for what cannot be counted in values, such as text and objects.
        stored_bytes = schedule.layout.bytes_per_example
        if is_copied_early:
            batch_bytes, group_values = 8 * values + sizes * stored_bytes, _SMALL_GROUP_VALUES
        else:  # These batches cost their whole window to decode, and may keep it, with other ranks' examples too.
            decoded_bytes = sum(chunk.values.nbytes for chunk in rows.chunks.values())
            window_bytes = max(decoded_bytes, len(index.lengths) * stored_bytes)
            batch_bytes = window_bytes / len(sizes) + sizes * _INDEX_BYTES_PER_EXAMPLE
            group_values = _LARGE_GROUP_VALUES

        groups = []
        turns, table = np.array(task.turns), np.stack([sizes, tokens, cells], axis=1)
        for first, last in group_by_size(values, group_values):
            group_rows = rows.select(slice(bounds[first], bounds[last]))
            counts = BatchCounts(turns[first:last], table[first:last])
            groups.append(RowGroup(group_rows, sizes[first:last], counts, int(batch_bytes[first:last].mean())))
        return groups


def _with_early_first_batch(tasks: Iterator[Fetched[WindowTask]]) -> Iterator[Fetched[WindowTask]]:
    """Give the first batch a task of its own, if its examples can lie in only a small part of its window's blocks."""
    for task, is_downloading in islice(tasks, 1):
        if len(task.turns) > 1 and task.sizes[0] <= len(task.blocks) // 4:
            yield Fetched(task._replace(bounds=task.bounds[:1], turns=task.turns[:1]), is_downloading)
            task = task._replace(bounds=task.bounds[1:], turns=task.turns[1:])
        yield Fetched(task, is_downloading)
    yield from tasks


def _decode_ahead(
    tasks: Iterator[Fetched[WindowTask]],
    decode: Callable[[WindowTask], list[RowGroup]],
    threads: BackgroundThreads | None,
) -> Iterator[list[RowGroup]]:
    """Decode each task. With threads, the next task is begun before this one is waited for, so two may run at once.

    Windows that are being downloaded do not overlap, since they would compete for the bytes that are needed first.
    """
    started: deque[Callable[[], list[RowGroup]]] = deque()
    for task, is_downloading in tasks:
        if threads is None or is_downloading:
            started.append(partial(decode, task))
            look_ahead = 0
        else:
            started.append(threads.start("shardio-decode", partial(decode, task)))
            look_ahead = 1
        while len(started) > look_ahead:
            yield started.popleft()()
    while started:
        yield started.popleft()()


def _interleave(windows: Iterator[list[RowGroup]], pad: Callable[[RowGroup], Iterator[Any]]) -> Iterator[BatchGroup]:
    """Let the windows of the lanes take their turns. A window or a group is only prepared when its first turn comes."""
    waiting: dict[int, RowGroup] = {}  # These are the groups that are not padded yet, by their first turn.
    source_by_turn: dict[int, Iterator[Any]] = {}

    def begin(group: RowGroup, turn: int) -> BatchGroup:
        """Pad a group, and return all batches from its first turn up to the first turn of some other group."""
        source_by_turn.update(dict.fromkeys(group.counts.turns.tolist(), pad(group)))
        # This pops the turns from here on until one is missing, with no Python step for each of them.
        sources = list(takewhile(bool, map(source_by_turn.pop, count(turn), repeat(None))))
        return BatchGroup(map(next, sources), len(sources), group.batch_bytes, group.counts)  # type: ignore[arg-type]

    turn = 0
    while True:
        while turn not in waiting:
            window = next(windows, None)
            if window is None:
                return
            waiting |= {int(group.counts.turns[0]): group for group in window}
            del window  # Its memory must not outlast its groups.
        batches = begin(waiting.pop(turn), turn)
        turn += batches.size
        yield batches


def _transform(
    groups: Iterator[BatchGroup], pool: TransformPool, transfer: DeviceTransfer | None
) -> Iterator[BatchGroup]:
    """Run the user's code on each batch, and yield each result as a group of its own."""
    in_pool: deque[tuple[int, BatchCounts | None]] = deque()

    def tasks() -> Iterator[BatchTask]:
        for group in groups:
            in_pool.append((group.batch_bytes, group.counts))
            in_pool.extend(repeat((group.batch_bytes, None), group.size - 1))
            items = iter(group.items)
            while some := list(islice(items, _TASKS_AT_ONCE)):
                yield from some

    for batch in pool.map(tasks()):
        yield BatchGroup(transfer.send_batch(batch) if transfer else [batch], 1, *in_pool.popleft())


def _make_examples(builder: BatchBuilder, epoch: int, group: RowGroup) -> Iterator[list[Example]]:
    """Yield the examples of each batch. Those of a few small, full batches are made together, which is quicker."""
    size = builder.schema.batch_size
    if builder.transform or size is None or (group.sizes != size).any():
        for task in _batch_tasks(group, _cut_columns(group), epoch):
            yield builder.examples(task)  # Under `map`, a StopIteration from the transform would end the epoch.
        return
    batches_together = [stop - start for start, stop in group_by_size(group.sizes, _EXAMPLES_AT_ONCE)]
    group = group._replace(sizes=np.array(batches_together) * size)
    for task in _batch_tasks(group, _cut_columns(group), epoch):
        examples = builder.examples(task)
        for start in range(0, len(examples), size):
            yield examples[start : start + size]


def _batch_tasks(group: RowGroup, data: Iterable[UnpaddedBatch | Batch], epoch: int) -> Iterator[BatchTask]:
    first = group.rows.origins.select(bounds_of(group.sizes)[:-1])
    firsts = zip(first.ids.tolist(), first.sources.tolist(), first.copies.tolist(), strict=True)
    return map(BatchTask, data, repeat(epoch), firsts)


def _cut_columns(group: RowGroup) -> Iterator[UnpaddedBatch]:
    """Return each batch's unpadded columns, from which its examples are made when its turn comes."""
    bounds = bounds_of(group.sizes).tolist()
    chunks = {name: group.rows.column(name).cut(bounds) for name in group.rows.chunks}
    columns = ({name: next(own) for name, own in chunks.items()} for _ in group.sizes)
    slices = list(map(slice, bounds, bounds[1:]))
    origins = (map(array.tolist().__getitem__, slices) for array in group.rows.origins)
    return map(UnpaddedBatch, columns, *origins)


def _has_short_rows(rows: Rows) -> bool:
    """Return whether the rows are so short that finding each in its window would take longer than padding it.

    Such rows are better put in order by the thread that decodes them, since the training loop's thread pads them.
    """
    return all(spans.lengths.sum() <= _SHORT_MEAN_LENGTH * len(spans.lengths) for spans in rows.spans.values())


def _count_values(rows: Rows, sizes: Array, packed_cells: Array | None) -> Array:
    """Return about how many values each batch holds in all its columns, once it is padded or packed."""
    starts = bounds_of(sizes)[:-1]
    values: Array = sizes * len(rows.chunks)
    for name, spans in rows.spans.items():
        cells = sizes * np.maximum.reduceat(spans.lengths, starts) if packed_cells is None else packed_cells
        values += cells * max(rows.chunks[name].type.width, 1)
    return values


def _pad_to(collate: CollateFunction | None) -> PadTo:
    return collate.pad_to if isinstance(collate, Collate) else None
