"""What every source hands to the writer: parts of the input, each of which yields short runs of records."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

PART_BYTES = 8 << 20  # About this much input is one task for one worker.
MAX_RECORD_BYTES = 256 << 20  # This is ten times a book of a million tagged tokens.
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB"
# A run is short, so that its objects are still in the CPU's cache when they are converted to columns. All sources
# must use these limits, because a field's shape is that of most records in the first run that has it.
RUN_RECORDS = 256
RUN_BYTES = 256 << 10
LINE_END = re.compile(b"\n")

LabelNames = Mapping[str, tuple[str, ...]]  # For each column of int labels, the name of each int.


class Place(NamedTuple):
    """Where a record came from, such as "train.jsonl, line 7"."""

    source: str
    number: int | None = None
    unit: str = "line"

    def __str__(self) -> str:
        return self.source if self.number is None else f"{self.source}, {self.unit} {self.number}"

    def after(self, earlier: int) -> "Place":
        """The same place, if `earlier` more lines come before it."""
        return self if self.number is None else self._replace(number=self.number + earlier)


class BadRecord(NamedTuple):
    """Stands for a record that could not be parsed, so that faults are reported or skipped in input order."""

    reason: str
    below: int = 0  # How many lines below the start of the record the fault is.


@dataclass(frozen=True)
class Layout:
    """How an input is read, in words for the user.

    Attributes:
        format: Such as "CoNLL, in 2 columns with tabs between".
        fields: Pairs of a field and where it comes from. They may be left out if the fields keep their own names.
        left_out: The columns of the input that are not stored.
        notice: Tells of a choice that the user may not expect, and how to change it.
    """

    format: str
    fields: tuple[tuple[str, str], ...] = ()
    left_out: tuple[str, ...] = ()
    notice: str = ""


@dataclass(frozen=True)
class Occurrence:
    """Something in the input that is counted over the whole write, and reported once at its end.

    Attributes:
        what: Says in the plural what is counted, such as "spans that overlap a longer one are left out".
        is_doubtful: Whether it is worth a notice. Otherwise it is a usual omission, and only the summary has it.
    """

    what: str
    count: int = 1
    is_doubtful: bool = True


Remark = Layout | Occurrence


@dataclass
class Records:
    """A short run of parsed values. The writer checks them, so they may be anything, `BadRecord` included."""

    records: Sequence[Any]
    sizes: Sequence[int]  # About how many bytes of input each record took.
    place: Callable[[int], Place]  # Gives the place of the record at an index.
    lines: int = 0  # How many lines or rows of input the run used up, blank ones included.
    remarks: list[tuple[Remark, Place]] = field(default_factory=list)  # They go to the driver in the part's report.

    def revised_remarks(self, revise: Callable[[Layout], Layout]) -> list[tuple[Remark, Place]]:
        """The remarks for a conversion of this run, with `revise` applied to each layout."""
        return [(revise(remark) if isinstance(remark, Layout) else remark, place) for remark, place in self.remarks]


class Part(Protocol):
    """A picklable piece of input. Where parts are cut decides the stored bytes, so it depends on the input alone."""

    @property
    def size(self) -> int:
        """Its share of the input's bytes, for the progress bar."""

    @property
    def continues(self) -> bool:
        """Whether it continues the file of the part before. Each part numbers its own lines from 1."""

    def key(self) -> str:
        """A string that changes whenever the records would, so that a resumed write can reuse a staged part."""

    def read(self) -> Iterator[Records]:
        """Parse the part."""


class Parser(ABC):
    """Parses the bytes of a part. Subclasses are frozen dataclasses, because their repr goes into the part's key."""

    @abstractmethod
    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        """Parse whole records. `source` names the input in places and messages."""

    @abstractmethod
    def layout(self) -> Layout:
        """Describe how the input is read."""

    def record_end(self) -> re.Pattern[bytes]:
        """A pattern after whose matches the input may be cut."""
        return LINE_END

    def read(self, data: bytes, source: str) -> Iterator[Records]:
        """Like `parse`, with the layout as the first remark."""
        if data.isspace():  # A tiny compressed file can hold a billion blank lines.
            yield from group_into_runs([], data.count(b"\n"))
            return
        for number, run in enumerate(self.parse(data, source)):
            if number == 0:
                run.remarks.insert(0, (self.layout(), Place(source)))
            yield run


@dataclass(frozen=True)
class DataPart:
    """A part that carries its own bytes, because a worker could not read them from a file."""

    source: str
    data: bytes
    size: int
    continues: bool
    parser: Parser

    def key(self) -> str:
        return repr((self.source, self.continues, self.parser, hashlib.sha256(self.data).hexdigest()))

    def read(self) -> Iterator[Records]:
        return self.parser.read(self.data, self.source)


@dataclass(frozen=True)
class LazyPart:
    """Input that must be read to be split, such as a gzip file. On a cluster, one worker splits it into subparts."""

    size: int
    split: Callable[[], Iterator[Part]]  # It must be picklable.
    continues: bool = False

    def key(self) -> str:
        raise TypeError("stage each of subparts(part): as one part it would give other bytes, in unbounded memory")

    def read(self) -> Iterator[Records]:
        for part in self.split():
            yield from part.read()


def subparts(part: Part) -> Iterator[Part]:
    """The parts to stage in the place of this one. They are those that a write on one machine would make."""
    return part.split() if isinstance(part, LazyPart) else iter([part])


def put_back(first: list[Part], rest: Iterator[Part]) -> Iterator[Part]:
    """The parts that were read ahead, and then the rest. The list is emptied, since a part may hold its data."""
    while first:
        yield first.pop(0)
    yield from rest


def group_into_runs(entries: Iterable[tuple[Any, int, Place]], lines: int = 0) -> Iterator[Records]:
    """Group (record, size, place) entries into runs. `lines` is how many lines they use up in all.

    An entry may hold a `Remark` in the place of a record.
    """
    records: list[Any] = []
    sizes: list[int] = []
    places: list[Place] = []
    remarks: list[tuple[Remark, Place]] = []
    run_bytes = 0
    for record, size, place in entries:
        if isinstance(record, Remark):
            remarks.append((record, place))
            continue
        if len(records) == RUN_RECORDS or run_bytes >= RUN_BYTES:
            yield Records(records, sizes, places.__getitem__, 0, remarks)
            records, sizes, places, remarks, run_bytes = [], [], [], [], 0
        records.append(record)
        sizes.append(size)
        places.append(place)
        run_bytes += size
    yield Records(records, sizes, places.__getitem__, lines, remarks)


@dataclass(frozen=True)
class ConvertedPart:
    """A part whose runs pass through a function. That must be picklable, and its repr goes into the key."""

    part: Part
    convert: Callable[[Records], Records]

    @property
    def size(self) -> int:
        return self.part.size

    @property
    def continues(self) -> bool:
        return self.part.continues

    def key(self) -> str:
        return repr((self.part.key(), self.convert))

    def read(self) -> Iterator[Records]:
        return map(self.convert, self.part.read())


def converted(part: Part, convert: Callable[[Records], Records]) -> Part:
    """The part with a function applied to each of its runs. A `LazyPart` stays one."""
    if isinstance(part, LazyPart):
        return replace(part, split=partial(_converted_subparts, part, convert))
    return ConvertedPart(part, convert)


def _converted_subparts(part: LazyPart, convert: Callable[[Records], Records]) -> Iterator[Part]:
    return (ConvertedPart(subpart, convert) for subpart in part.split())
