"""Carry out a plan: turn its jobs into examples or padded batches."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from hashlib import sha256
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from shardio.errors import InputError, ShardWarning, UsageError
from shardio.format.chunk import Array, fill
from shardio.format.schema import STRINGS
from shardio.plan.epoch import Epoch, Job, in_turn
from shardio.plan.layout import Layout
from shardio.plan.noise import digest
from shardio.plan.options import Options, widen
from shardio.read.padding import Rows
from shardio.read.view import View
from shardio.torch.collate import Collate
from shardio.torch.example import Example, Schema
from shardio.torch.group import Custom, Group

Transform = Callable[[Example, np.random.Generator], Mapping[str, Any]]
Stage = Callable[[Group | Custom], Any]
CollateFunction = Callable[[list[Example]], Any]


class Item(NamedTuple):
    """One batch, not yet cut out of its group, with its stored size. `cells` counts tokens and padding."""

    group: Any
    number: int
    examples: int
    tokens: int
    cells: int
    bytes: int


class Feed:
    """One dataset's data, options and transform. It holds no position, so any number of passes can share it."""

    def __init__(self, view: View, options: Options, transform: Transform | None) -> None:
        self.view, self.options, self.transform = view, options, transform
        self.schema = Schema(
            view.fields,
            view.length_column,
            options.batch_size,
            options.max_tokens,
            sends_alone=options.overlong == "alone",
            masks_fillers=not options.shuffle,
            listed=tuple(name for name, field in view.fields.items() if not (field.is_tensor or field.type.is_list)),
        )
        self._layouts: dict[int, Layout] = {}
        if options.max_tokens:
            self._check_budget()

    def __getstate__(self) -> dict[str, Any]:
        """Only a budget's layout is costly to make again."""
        return {**vars(self), "_layouts": self._layouts if self.options.max_tokens else {}}

    def for_collate(self, collate: CollateFunction) -> "Feed":
        """A token budget counts padding, so its plan depends on `pad_to`."""
        if not self.options.knows_batches:
            raise UsageError("to make batches, the dataset needs batch_size or max_tokens")
        pad_to = collate.pad_to if isinstance(collate, Collate) else None
        if pad_to is not None and self.options.max_tokens:
            return Feed(self.view, replace(self.options, pad_to=pad_to), self.transform)
        longest = self.view.store.histogram(self.view.length_column).longest
        if isinstance(pad_to, tuple) and longest > pad_to[-1] and self.transform is None:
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
        return -(-self.view.store.manifest.examples // world)

    def fingerprint(self) -> dict[str, Any]:
        """All that a saved position depends on, in plain JSON."""
        view, options = self.view, asdict(self.options)
        if isinstance(self.options.pad_to, tuple):
            options["pad_to"] = list(self.options.pad_to)
        changed = {
            name: sha256(ascii(vocab.words).encode()).hexdigest()[:16]
            for name, vocab in view.given.items()
            if not view.store.columns[name].dictionary or vocab != view.store.vocab(name)
        }
        data = {
            "dataset": view.store.manifest.digest,
            "columns": sorted(view.fields),
            "length_column": view.length_column,
        }
        return {**data, "vocab": changed, **options}

    def examples(self, epoch: Epoch, jobs: Iterable[Job]) -> Iterator[list[Example]]:
        """The jobs' batches as lists of examples."""
        return in_turn(jobs, partial(self._job_examples, epoch))

    def batches(
        self, epoch: Epoch, jobs: Iterable[Job], collate: CollateFunction, stage: Stage | None = None
    ) -> Iterator[Item]:
        """The jobs' batches, collated. `stage` gets each group once, before any of its batches is delivered."""
        return in_turn(jobs, partial(self._job_batches, epoch, collate, stage or (lambda group: group)))

    def _groups(self, epoch: Epoch, job: Job) -> Iterator[tuple[Rows, Array, Array]]:
        selection = epoch.select(job)
        rows, sizes, lengths = self.view.decode(selection, self.options.truncate_at), selection.sizes, selection.lengths
        del selection
        done = 0
        for group, counts in rows.groups(sizes):
            yield group, counts, lengths[done : done + len(group.rows)]
            done += len(group.rows)

    def _job_examples(self, epoch: Epoch, job: Job) -> Iterator[list[Example]]:
        for rows, sizes, _ in self._groups(epoch, job):
            yield from self._examples(rows, sizes, epoch.number)

    def _job_batches(self, epoch: Epoch, collate: CollateFunction, stage: Stage, job: Job) -> Iterator[Item]:
        stock = collate if type(collate) is Collate else None
        encodes = stock and any(name in stock.vocab and f.type == STRINGS for name, f in self.schema.fields.items())
        pad_to = collate.pad_to if isinstance(collate, Collate) else None
        for rows, sizes, lengths in self._groups(epoch, job):
            starts = sizes.cumsum() - sizes
            tokens, cells = (
                np.add.reduceat(lengths, starts),
                sizes * widen(np.maximum.reduceat(lengths, starts), pad_to),
            )
            tallies = sizes.tolist(), tokens.tolist(), cells.tolist(), (8 * rows.cells(sizes)).tolist()
            if stock and not self.transform and not encodes:  # the tuned path: no example is ever made
                groups: Iterable[Any] = repeat(stage(stock.group_rows(rows, sizes, self.schema)))
                numbers: Iterable[int] = range(len(sizes))
            else:
                lists = self._examples(rows, sizes, epoch.number)
                groups = (stage(stock.group_examples(batch) if stock else Custom(collate(batch))) for batch in lists)
                numbers = repeat(0, len(sizes))
            yield from map(Item._make, zip(groups, numbers, *tallies, strict=False))

    def _examples(self, rows: Rows, sizes: Array, epoch: int) -> Iterator[list[Example]]:
        """A batch at a time: thousands of lists alive at once would set off full garbage collections."""
        assert rows.ids is not None
        bounds = [0, *sizes.cumsum().tolist()]
        columns = {name: rows.column(name).cut(bounds) for name in self.schema.fields}
        ids, filler = rows.ids.tolist(), rows.filler.tolist()
        for index, (start, stop) in enumerate(pairwise(bounds)):
            examples = [Example() for _ in range(start, stop)]
            for name, chunks in columns.items():
                fill(examples, name, chunks[index])
            schema = self.schema if stop - start == self.schema.batch_size else replace(self.schema, batch_size=None)
            for example, origin in zip(examples, zip(ids[start:stop], filler[start:stop], repeat(schema)), strict=True):
                example.origin = origin
            yield self._transformed(examples, schema, epoch) if self.transform else examples

    def _transformed(self, examples: list[Example], schema: Schema, epoch: int) -> list[Example]:
        assert self.transform is not None
        listed, results = schema.listed, []
        replaced: set[str] = set()
        for example in examples:
            before = [example.get(name) for name in listed]
            rng = np.random.default_rng(digest(("transform", self.options.seed, epoch, example.id)))
            try:
                result = self.transform(example, rng)
            except Exception as error:
                error.add_note(f"in the transform of example {example.id} of {self.view.store.folder.label}")
                raise
            if not isinstance(result, Mapping):
                raise UsageError(
                    f"a transform must return the example, but gave {result!r:.60} for example {example.id}"
                )
            replaced |= {name for name, value in zip(listed, before, strict=True) if result.get(name) is not value}
            results.append(Example(result))
        if replaced:  # stored values that could not be a tensor may have become values that can
            schema = replace(schema, listed=tuple(name for name in listed if name not in replaced))
        for example, result in zip(examples, results, strict=True):
            result.origin = example.id, example.filler, schema
        return results

    def _check_budget(self) -> None:
        options, store, name = self.options, self.view.store, self.view.length_column
        if name is None:
            raise UsageError(f"max_tokens needs a list column, and {store.folder.label} has none")
        limit, histogram = options.longest_allowed or 0, store.histogram(name)
        if not limit:
            raise UsageError(f"no width of pad_to={options.pad_to} fits in max_tokens={options.max_tokens}")
        if options.overlong == "error" and histogram.longest > limit:
            padded = f" with pad_to={options.pad_to}" * (options.pad_to is not None)
            raise InputError(
                f"{store.folder.label}: {histogram.counts[histogram.lengths > limit].sum():,} example(s) do not fit in "
                f"max_tokens={options.max_tokens}{padded}; the longest has {histogram.longest} tokens in {name!r}. "
                "Raise max_tokens, or choose overlong='truncate' or overlong='alone'"
            )
