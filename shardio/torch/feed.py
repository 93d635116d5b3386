"""Carry out a plan: turn its jobs into examples or padded batches."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, pairwise, repeat
from typing import Any

import numpy as np

from shardio.errors import ShardWarning, UsageError
from shardio.format.chunk import Array
from shardio.format.schema import STRINGS
from shardio.plan.epoch import Epoch, Job, in_turn
from shardio.plan.layout import Layout
from shardio.plan.options import PlanOptions, widen
from shardio.plan.packing import place
from shardio.read import ids
from shardio.read.budget import check_budget
from shardio.read.fetch import fetch_ahead
from shardio.read.rows import Rows
from shardio.read.view import View
from shardio.torch.collate import Collate
from shardio.torch.decoders import Decoders
from shardio.torch.example import Example, Schema
from shardio.torch.group import Group, Single
from shardio.torch.transform import BatchTransform, CollateFunction, Maker, Task, Transform

Stage = Callable[[Group | Single], Iterator[Any]]
Making = Callable[[Iterable[Task]], Iterator[Any]]
# A batch in waiting: the iterator that gives it next, then its examples, tokens, tokens with padding, and bytes.
Item = tuple[Iterator[Any], int, int, int, int]

# Values converted at once. A large group has many rows of each length, but suits only data that stays narrow.
_LARGE_GROUP, _SMALL_GROUP = 1 << 22, 1 << 19


class Feed:
    """One dataset's data, options and transforms. It holds no position, so any number of passes can share it."""

    def __init__(
        self, view: View, options: PlanOptions, transform: Transform | None, batch_transform: BatchTransform | None
    ) -> None:
        self.view, self.options = view, options
        schema = Schema(
            view.fields,
            view.length_column,
            None if options.pack_to else options.batch_size,
            options.max_tokens,
            (options.run, options.pack_to) if options.pack_to else None,
            sends_alone=options.overlong == "alone",
            masks_fillers=not options.shuffle,
            vocabs=view.vocab,
            listed=tuple(name for name, field in view.fields.items() if not (field.is_tensor or field.type.is_list)),
        )
        self.maker = Maker(
            schema, tuple(store.folder.label for store in view.supply.stores), transform, batch_transform
        )
        self._layouts: dict[int, Layout] = {}
        if options.budget:
            check_budget(view, options)

    def __getstate__(self) -> dict[str, Any]:
        """Only a budget's layout is costly to make again."""
        return {**vars(self), "_layouts": self._layouts if self.options.budget else {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        schema = replace(state["maker"].schema, vocabs=state["view"].vocab)
        vars(self).update(state, maker=replace(state["maker"], schema=schema))

    def for_collate(self, collate: CollateFunction) -> "Feed":
        """A token budget counts padding, so its plan depends on `pad_to`."""
        if not self.options.knows_batches:
            raise UsageError("to make batches, the dataset needs batch_size or max_tokens")
        pad_to = collate.pad_to if isinstance(collate, Collate) else None
        if pad_to is not None and self.options.max_tokens:
            options = replace(self.options, pad_to=pad_to)
            return Feed(self.view, options, self.maker.transform, self.maker.batch_transform)
        if isinstance(pad_to, tuple) and self.maker.transform is None:
            count, longest = self.view.supply.longer_than(pad_to[-1], self.view.length_column)
            if count:
                raise UsageError(f"the longest example has {longest} tokens, but the widest of pad_to is {pad_to[-1]}")
        return self

    def layout(self, world: int) -> Layout:
        if world not in self._layouts:
            layout = self._layouts[world] = Layout(self.view.corpus(), self.options, world)
            if layout.examples and not self.options.steps(layout.batches, world):
                warnings.warn(
                    f"drop_last leaves no batches: {layout.examples} examples do not fill one step on {world} rank(s)",
                    ShardWarning,
                    stacklevel=2,
                )
        return self._layouts[world]

    def steps(self, world: int) -> int:
        return self.options.steps(self.layout(world).batches, world)

    def examples_per_rank(self, world: int) -> int:
        """Where there is no token budget, and the last step is pooled."""
        if self.options.drop_last:
            return self.steps(world) * self.options.run
        return -(-self.view.supply.examples // world)

    def tokens_per_batch(self, world: int) -> float:
        options, layout = self.options, self.layout(world)
        if not options.knows_batches:
            raise UsageError("tokens_per_batch needs batch_size or max_tokens")
        tokens = self.view.supply.tokens(self.view.length_column, options.truncate_at)
        if options.drop_last and not options.budget:
            return tokens / max(layout.examples, 1) * options.run
        return tokens / max(layout.batches, 1)

    def fingerprint(self) -> dict[str, Any]:
        """All that a saved position depends on, in plain JSON."""
        view, options = self.view, asdict(self.options)
        if isinstance(self.options.pad_to, tuple):
            options["pad_to"] = list(self.options.pad_to)
        changed = {name: ids.digest(vocab) for name, vocab in view.changed_vocabs().items()}
        data = {"dataset": view.supply.key, "columns": sorted(view.fields), "length_column": view.length_column}
        return {**data, "vocab": changed, **options}

    def examples(self, epoch: Epoch, jobs: Iterable[Job]) -> Iterator[list[Example]]:
        """The jobs' batches as lists of examples."""
        return (self.maker.examples(next(tasks)) for tasks, *_ in self._items(epoch, jobs, None, None))

    def batches(
        self,
        epoch: Epoch,
        jobs: Iterable[Job],
        collate: CollateFunction,
        stage: Stage = iter,
        run: Making | None = None,
        decoders: Decoders | None = None,
    ) -> Iterator[Item]:
        """The jobs' batches. `stage` gets each group once, before any of its batches is delivered.

        Off the tuned path, `run` turns tasks into batches, as `maker.batch` does.
        """
        if self.is_tuned(collate):
            return self._items(epoch, jobs, collate, stage, decoders)
        return self._made(self._items(epoch, jobs, collate, None, decoders), collate, stage, run)

    def is_tuned(self, collate: CollateFunction) -> bool:
        """Whether none of the user's code runs for a batch."""
        return self._pads_from_window(collate) and self.maker.batch_transform is None

    def _pads_from_window(self, collate: CollateFunction | None) -> bool:
        """Whether batches can be padded straight from the decoded window, with no example ever made."""
        if type(collate) is not Collate or self.maker.transform:
            return False
        return not any(name in collate.vocab and field.type == STRINGS for name, field in self.view.fields.items())

    def _made(
        self, items: Iterator[Item], collate: CollateFunction, stage: Stage, run: Making | None
    ) -> Iterator[Item]:
        begun: deque[Item] = deque()

        def tasks() -> Iterator[Task]:
            for item in items:
                begun.append(item)
                yield next(item[0])

        for batch in run(tasks()) if run else (self.maker.batch(collate, task) for task in tasks()):
            yield stage(Single(batch)), *begun.popleft()[1:]

    def _items(
        self,
        epoch: Epoch,
        jobs: Iterable[Job],
        collate: CollateFunction | None,
        stage: Stage | None,
        decoders: Decoders | None = None,
    ) -> Iterator[Item]:
        """With a `stage`, items that give batches; else items that give tasks."""
        fetched = fetch_ahead(jobs, partial(self.view.wants, epoch))
        lazy = ((job, self._job_items(epoch, collate, stage, job), downloads) for job, downloads in fetched)
        return in_turn(decoders(lazy) if decoders else (each[:2] for each in lazy))

    def _job_items(
        self, epoch: Epoch, collate: CollateFunction | None, stage: Stage | None, job: Job
    ) -> Iterator[Item]:
        rows, selection = self.view.decode(epoch, job)
        lengths, sizes, pack_to = selection.lengths, selection.sizes, self.options.pack_to
        starts = sizes.cumsum() - sizes
        if pack_to:
            cells = place(lengths, sizes, pack_to)[1] * pack_to
        else:
            pad_to = collate.pad_to if isinstance(collate, Collate) else None
            cells = sizes * widen(np.maximum.reduceat(lengths, starts), pad_to)
        values = rows.cells(sizes, cells if pack_to else None)
        stored = int(epoch.layout.example_bytes)  # stands in for what cannot be counted in values: text, objects
        tallies = (sizes, np.add.reduceat(lengths, starts), cells, 8 * values + sizes * stored)
        waiting = deque(rows.groups(sizes, values, _LARGE_GROUP if stage is iter else _SMALL_GROUP))
        del rows, selection, lengths  # so the decoded window goes as soon as its last group is padded

        def group(rows: Rows, sizes: Array) -> Iterator[Iterator[Any]]:
            return repeat(self._group(rows, sizes, epoch.number, collate, stage), len(sizes))

        groups = (group(*waiting.popleft()) for _ in range(len(waiting)))
        yield from zip(chain.from_iterable(groups), *(tally.tolist() for tally in tallies), strict=True)

    def _group(
        self, rows: Rows, sizes: Array, epoch: int, collate: CollateFunction | None, stage: Stage | None
    ) -> Iterator[Any]:
        bounds = [0, *sizes.cumsum().tolist()]
        values: Iterable[Any]
        if isinstance(collate, Collate) and self._pads_from_window(collate):
            values = group = collate._group(rows, sizes, self.maker.schema)
            if stage:
                return stage(group)
        else:  # examples are made a batch at a time: thousands of lists alive at once set off full garbage collections
            columns = {name: rows.column(name).cut(bounds) for name in self.view.fields}
            values = ({name: chunks[index] for name, chunks in columns.items()} for index in range(len(sizes)))
        origins = (rows.origins.select(slice(*ends)) for ends in pairwise(bounds))
        return map(Task, values, origins, repeat(rows.filler), repeat((self.options.seed, epoch)))
