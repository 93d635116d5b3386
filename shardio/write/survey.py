"""Reads the values of some columns of a write's inputs, where their manifests do not say enough to unify them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Protocol, TypeVar

import numpy as np

from shardio.format.chunk import Chunk
from shardio.format.schema import LABEL_PAD
from shardio.read.store import Store
from shardio.write.executors import RunTasks
from shardio.write.recode import Section, cut_sections, load_ahead, read_batches


class ValueSurvey(Protocol):
    """What is learnt from one column in one section of an input."""

    def add(self, chunk: Chunk, first: int) -> None:
        """Look at a block, whose first example has this position in the input."""


S = TypeVar("S", bound=ValueSurvey)


@dataclass
class ExactnessSurvey:
    """Whether a float holds every int exactly."""

    fits_float: bool = True

    def add(self, chunk: Chunk, first: int) -> None:
        self.fits_float &= chunk.fits_float()


@dataclass
class NegativeSurvey:
    """Whether -100 occurs, and whether a negative int does that cannot stand for "no label", as -100 and -1 can."""

    has_label_pad: bool = False
    has_others: bool = False

    def add(self, chunk: Chunk, first: int) -> None:
        is_label_pad = chunk.values == LABEL_PAD
        self.has_label_pad |= bool(is_label_pad.any())
        self.has_others |= bool(((chunk.values < -1) & ~is_label_pad).any())


@dataclass
class LabelSurvey:
    """How often each int occurs."""

    counts: Counter[int] = field(default_factory=Counter)

    def add(self, chunk: Chunk, first: int) -> None:
        labels, counts = np.unique(chunk.filled_values(), return_counts=True)
        self.counts.update(dict(zip(labels.tolist(), counts.tolist(), strict=True)))


@dataclass
class StringSurvey:
    """How often each string occurs in a JSON column, and the position and value of the first other thing in it."""

    counts: Counter[str] = field(default_factory=Counter)
    other: tuple[int, Any] | None = None

    def add(self, chunk: Chunk, first: int) -> None:
        values = chunk.filled_values().tolist()
        if set(map(type, values)) <= {str}:
            self.counts.update(values)
        elif self.other is None:
            rows = enumerate(chunk.to_python(absent=None), first)
            self.other = next((position, value) for position, value in rows if not isinstance(value, str | None))


def survey_columns(
    stores: Sequence[Store], wanted: Sequence[list[str]], new_survey: Callable[[], S], run: RunTasks
) -> Iterator[tuple[int, str, S]]:
    """Survey the `wanted` columns of each store. Yields the store's number, the column and one section's survey."""
    numbers = [number for number, names in enumerate(wanted) if names]
    loaded = load_ahead([stores[number] for number in numbers], tables=True, dictionaries=False)

    def tasks() -> Iterator[tuple[Any, ...]]:
        for number, store in zip(numbers, loaded, strict=True):
            first = 0
            for section in cut_sections(store):
                yield number, section, first, {name: new_survey() for name in wanted[number]}
                first += int(section.table.examples.sum())

    for number, surveys in run(_survey_section, tasks()):
        for name, survey in surveys.items():
            yield number, name, survey


def _survey_section(number: int, section: Section, first: int, surveys: dict[str, S]) -> tuple[int, dict[str, S]]:
    store = section.open()
    for block in chain.from_iterable(read_batches(store, list(surveys))):
        for name, frame in block.frames.items():
            surveys[name].add(store.decode_frame(block.number, name, frame, block.lengths.get(name)), first)
        first += block.examples
    return number, surveys
