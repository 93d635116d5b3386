"""Carry out a plan: turn its jobs into examples or padded batches."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from hashlib import sha256
from itertools import chain, pairwise, repeat, starmap
from typing import Any

import numpy as np

from shardio.errors import InputError, ShardWarning, UsageError
from shardio.format.chunk import Array, fill
from shardio.format.schema import STRINGS
from shardio.plan.epoch import Epoch, Job, in_turn
from shardio.plan.layout import Layout
from shardio.plan.options import Options, widen
from shardio.read.rows import Rows
from shardio.read.view import View
from shardio.torch.collate import Collate
from shardio.torch.example import Example, Schema
from shardio.torch.group import Group, Single
from shardio.torch.transform import Transform, transformed

Stage = Callable[[Group | Single], Iterator[Any]]
CollateFunction = Callable[[list[Example]], Any]
# A batch in waiting: the iterator that gives it next, then its examples, tokens, tokens with padding, and bytes.
Item = tuple[Iterator[Any], int, int, int, int]

# Values converted at once. A large group has many rows of each length, but suits only data that stays narrow.
_LARGE_GROUP, _SMALL_GROUP = 1 << 22, 1 << 19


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
            vocabs=view.vocab,
            listed=tuple(name for name, field in view.fields.items() if not (field.is_tensor or field.type.is_list)),
        )
        self._layouts: dict[int, Layout] = {}
        if options.max_tokens:
            self._check_budget()

    def __getstate__(self) -> dict[str, Any]:
        """Only a budget's layout is costly to make again."""
        return {**vars(self), "_layouts": self._layouts if self.options.max_tokens else {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, schema=replace(state["schema"], vocabs=state["view"].vocab))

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

    def tokens_per_batch(self, world: int) -> float:
        options, layout = self.options, self.layout(world)
        if not options.knows_batches:
            raise UsageError("tokens_per_batch needs batch_size or max_tokens")
        lengths, counts = self.view.store.histogram(self.view.length_column)
        tokens = int(np.minimum(lengths, options.truncate_at or lengths) @ counts)
        if options.drop_last and not options.max_tokens:
            return tokens / max(layout.examples, 1) * options.run
        return tokens / max(layout.batches, 1)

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
        self, epoch: Epoch, jobs: Iterable[Job], collate: CollateFunction, stage: Stage = iter
    ) -> Iterator[Item]:
        """The jobs' batches, collated. `stage` gets each group once, before any of its batches is delivered."""
        return in_turn(jobs, partial(self._job_batches, epoch, collate, stage))

    def is_tuned(self, collate: CollateFunction) -> bool:
        """Whether batches can be padded straight from the decoded window, with no example ever made."""
        if type(collate) is not Collate or self.transform:
            return False
        return not any(name in collate.vocab and field.type == STRINGS for name, field in self.schema.fields.items())

    def _job_examples(self, epoch: Epoch, job: Job) -> Iterator[list[Example]]:
        rows, selection = self.view.decode(epoch, job)
        for group, sizes in rows.groups(selection.sizes, rows.cells(selection.sizes), _SMALL_GROUP):
            yield from self._examples(group, sizes, epoch.number)

    def _job_batches(self, epoch: Epoch, collate: CollateFunction, stage: Stage, job: Job) -> Iterator[Item]:
        rows, selection = self.view.decode(epoch, job)
        lengths, sizes = selection.lengths, selection.sizes
        starts, values = sizes.cumsum() - sizes, rows.cells(sizes)
        widths = widen(np.maximum.reduceat(lengths, starts), collate.pad_to if isinstance(collate, Collate) else None)
        stored = int(epoch.layout.example_bytes)  # stands in for what cannot be counted in values: text, objects
        tallies = (sizes, np.add.reduceat(lengths, starts), sizes * widths, 8 * values + sizes * stored)
        del selection, lengths
        most = _LARGE_GROUP if stage is iter and self.is_tuned(collate) else _SMALL_GROUP
        groups = (
            self._collated(group, counts, epoch.number, collate, stage)
            for group, counts in rows.groups(sizes, values, most)
        )
        yield from zip(chain.from_iterable(groups), *(tally.tolist() for tally in tallies), strict=True)

    def _collated(
        self, rows: Rows, sizes: Array, epoch: int, collate: CollateFunction, stage: Stage
    ) -> Iterator[Iterator[Any]]:
        """For each batch, the iterator that gives it."""
        if isinstance(collate, Collate) and self.is_tuned(collate):
            return repeat(stage(collate._group(rows, sizes, self.schema)), len(sizes))
        return (stage(Single(collate(examples))) for examples in self._examples(rows, sizes, epoch))

    def _examples(self, rows: Rows, sizes: Array, epoch: int) -> Iterator[list[Example]]:
        """A batch at a time: thousands of lists alive at once would set off full garbage collections."""
        bounds = [0, *sizes.cumsum().tolist()]
        columns = {name: rows.column(name).cut(bounds) for name in self.schema.fields}
        ids, short = rows.ids.tolist(), replace(self.schema, batch_size=None)
        for index, (start, stop) in enumerate(pairwise(bounds)):
            schema = self.schema if stop - start == self.schema.batch_size else short
            examples = list(starmap(Example, repeat((), stop - start)))
            for example, position in zip(examples, ids[start:stop], strict=True):
                example.origin = position, rows.filler, schema
            for name, chunks in columns.items():
                fill(examples, name, chunks[index])
            if self.transform:
                examples = transformed(
                    self.transform, examples, (self.options.seed, epoch), self.view.store.folder.label
                )
            yield examples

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
