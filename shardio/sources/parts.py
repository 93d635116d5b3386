"""What the writer asks of every source."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

PART_BYTES = 8 << 20  # of input, for one task of one worker
MAX_RECORD = 256 << 20  # bytes of input: ten times a book of a million tagged tokens
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD >> 20} MiB"
RUN_RECORDS, _RUN_BYTES = 256, 256 << 10  # parsed objects should still be in the CPU's cache when they are converted


class Place(NamedTuple):
    """Where a record came from."""

    source: str
    number: int | None = None
    unit: str = "line"

    def __str__(self) -> str:
        return self.source if self.number is None else f"{self.source}, {self.unit} {self.number}"

    def after(self, earlier: int) -> "Place":
        return self if self.number is None else self._replace(number=self.number + earlier)


class BadRecord(NamedTuple):
    """Stands where a record could not be parsed, so that faults are reported, or skipped, in input order."""

    reason: str
    below: int = 0  # lines from the start of the record to the fault


@dataclass
class Records:
    """A short run of parsed values. The writer checks them, so they may be anything, `BadRecord` included."""

    records: Sequence[Any]
    sizes: Sequence[int]  # about how many bytes of input each took
    place: Callable[[int], Place]  # of the record at an index
    lines: int = 0  # how many lines (or rows) of input the run used up, blank ones included


class Part(Protocol):
    """A picklable piece of input of about PART_BYTES. Where parts are cut may depend on the input alone."""

    @property
    def size(self) -> int:
        """Its share of the input's bytes, for the progress bar."""

    @property
    def continues(self) -> bool:
        """Whether its places count on from the lines of the part before. Each part numbers its own from 1."""

    def key(self) -> str:
        """Changes whenever the records would, so that a part staged earlier can be trusted."""

    def read(self) -> Iterator[Records]: ...


@dataclass(frozen=True)
class Uncut:
    """Input that has to be read to be cut, such as a gzip file. One worker makes its parts, one at a time."""

    size: int
    cut: Callable[[], Iterator[Part]]  # picklable
    continues: bool = False

    def key(self) -> str:
        raise TypeError("stage each of subparts(part): as one part it would give other bytes, in unbounded memory")

    def read(self) -> Iterator[Records]:
        """Places count from the start of each piece."""
        return (run for part in self.cut() for run in part.read())


def subparts(part: Part) -> Iterator[Part]:
    """The parts that a local write would stage in the place of this one."""
    return part.cut() if isinstance(part, Uncut) else iter([part])


def runs(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Cut records of these sizes into the (start, stop) ranges to parse at once."""
    weight = np.maximum(np.asarray(sizes) / _RUN_BYTES, 1 / RUN_RECORDS)
    starts = np.unique((weight.cumsum() - weight).astype(np.int64), return_index=True)[1]
    return pairwise([*starts.tolist(), len(sizes)])


def group_into_runs(entries: Iterable[tuple[Any, int, Place]], lines: int = 0) -> Iterator[Records]:
    """Gather (record, size, place) entries, which use up this many lines in all."""
    run: list[tuple[Any, int, Place]] = []
    size = 0
    for entry in entries:
        if len(run) == RUN_RECORDS or size >= _RUN_BYTES:
            yield _records(run, 0)
            run, size = [], 0
        run.append(entry)
        size += entry[1]
    yield _records(run, lines)


def _records(run: list[tuple[Any, int, Place]], lines: int) -> Records:
    return Records([entry[0] for entry in run], [entry[1] for entry in run], lambda index: run[index][2], lines)
