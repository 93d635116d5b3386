"""The work that needs Python for each batch: examples, the user's transforms, and a collate function."""

import random
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import repeat, starmap
from typing import Any, NamedTuple

import numpy as np
import torch

from shardio.errors import UsageError
from shardio.format.chunk import Chunk, fill
from shardio.plan.randomness import Key, digest
from shardio.read.rows import Origins
from shardio.torch.batch import Batch
from shardio.torch.example import Example, Schema

Transform = Callable[[Example, np.random.Generator], Mapping[str, Any]]
BatchTransform = Callable[[Any, np.random.Generator], Any]
CollateFunction = Callable[[list[Example]], Any]


class Task(NamedTuple):
    """One batch as it was decoded: its columns, or the padded batch if nothing needs its examples."""

    values: dict[str, Chunk] | Batch
    origins: Origins
    filler: bool
    key: Key  # the seed and the epoch

    @property
    def own_key(self) -> Key:
        """No other batch of the epoch begins with the same example."""
        return (*self.key, *(int(each[0]) for each in self.origins))


@dataclass(frozen=True)
class Maker:
    """Turns tasks into examples or batches, in any thread or process."""

    schema: Schema
    labels: tuple[str, ...]  # of the members of the mixture
    transform: Transform | None
    batch_transform: BatchTransform | None

    def examples(self, task: Task) -> list[Example]:
        assert not isinstance(task.values, Batch)
        ids, sources = task.origins.ids.tolist(), task.origins.sources.tolist()
        is_short = self.schema.batch_size not in (None, len(ids))
        schema = replace(self.schema, batch_size=None) if is_short else self.schema
        examples = list(starmap(Example, repeat((), len(ids))))
        for example, origin in zip(examples, zip(ids, repeat(task.filler), sources, repeat(schema)), strict=True):
            example.origin = origin
        for name, chunk in task.values.items():
            fill(examples, name, chunk)
        return self._transformed(self.transform, examples, task, schema) if self.transform else examples

    def batch(self, collate: CollateFunction, task: Task) -> Any:
        batch = task.values if isinstance(task.values, Batch) else collate(self.examples(task))
        if self.batch_transform is None:
            return batch
        try:
            result = self.batch_transform(batch, np.random.default_rng(digest(("batch", *task.own_key))))
        except Exception as error:
            first = f"example {task.origins.ids[0]} of {self.labels[task.origins.sources[0]]}"
            error.add_note(f"in the transform of the batch that begins with {first}")
            raise
        if result is None:
            raise UsageError("batch_transform must return the batch, but gave None")
        return result

    def _transformed(self, transform: Transform, examples: list[Example], task: Task, schema: Schema) -> list[Example]:
        listed, results = schema.listed, []
        replaced: set[str] = set()
        for example, copy in zip(examples, task.origins.copies.tolist(), strict=True):
            before = [example.get(name) for name in listed]
            rng = np.random.default_rng(digest(("transform", *task.key, example.id, example.source, copy)))
            try:
                result = transform(example, rng)
            except Exception as error:
                error.add_note(f"in the transform of example {example.id} of {self.labels[example.source]}")
                raise
            if not isinstance(result, Mapping):
                raise UsageError(
                    f"a transform must return the example, but gave {result!r:.60} for example {example.id}"
                )
            replaced |= {name for name, value in zip(listed, before, strict=True) if result.get(name) is not value}
            results.append(Example(result))
        if schema.max_tokens:  # here too, for a collate function of the user's own
            lengths = [len(value) for result in results if isinstance(value := result.get(schema.main or ""), Sized)]
            schema.check_budget(len(results), max(lengths, default=0), examples[0].id)
        if replaced:  # stored values that could not be a tensor may have become values that can
            schema = replace(schema, listed=tuple(name for name in listed if name not in replaced))
        for example, result in zip(examples, results, strict=True):
            result.origin = *example.origin[:3], schema
        return results


def seed_globals(*key: int | str) -> None:
    """Give a worker process's global generators streams of their own."""
    random.seed(digest(("random", *key)))
    np.random.seed(np.frombuffer(digest(("numpy", *key)).to_bytes(16, "little"), "<u4"))
    torch.default_generator.manual_seed(digest(("torch", *key)) % 2**63)
