"""What an input format consists of."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from shardio.errors import InputError
from shardio.sources.content import Content
from shardio.sources.options import SourceOptions
from shardio.sources.parts import DataPart, LabelNames, Parser, Part

EXPORT_ADVICE = "export it as JSONL or Parquet"


class UnsupportedFormatError(InputError):
    """A file is in a format that shardio does not read. The message begins with the file's name."""


class AmbiguousFormatError(InputError):
    """Only --format can settle what a file is. The message begins with the file's name."""


class Fit(Enum):
    """How well a sample fits a format."""

    NO = auto()
    MAYBE = auto()  # If no format fits clearly, the user is asked to choose among those that may.
    YES = auto()  # The format is used unless another fits as clearly.
    CERTAIN = auto()  # A signature, a syntax or a header shows the format, so no other is asked.

    @classmethod
    def of(cls, fits: object) -> "Fit":
        return cls.YES if fits else cls.NO

    @classmethod
    def certain_if(cls, fits: object) -> "Fit":
        return cls.CERTAIN if fits else cls.NO


class NearMiss(NamedTuple):
    """The sample is nearly in a format, so it is not plain text, but it would be misread as it is."""

    message: str  # It follows the file's name, and says what the file is and what to do.


@dataclass(frozen=True)
class ReadContext:
    """All that decides a file's records, apart from its own bytes."""

    options: SourceOptions
    labels: LabelNames = field(default_factory=dict)  # Those of the first file that has any.
    common_layouts: Mapping[str, Any] = field(default_factory=dict)  # Each format's `common_layout`, by its name.


@dataclass(frozen=True)
class InputFormat:
    """An entry of the registry. A file is split at its parser's `record_end`, unless there is a `split` function."""

    name: str
    family: str  # The name of the format that it is grouped with. In a folder, --format takes that whole family.
    suffixes: tuple[str, ...]
    fits: Callable[[Content], Fit | NearMiss]
    parser: Callable[[Content, ReadContext], Parser] | None = None
    example: str = "a record"  # What an example is, for the message that asks the user to choose a format.
    options: tuple[str, ...] = ()  # Which of `eos`, `group_by` and `separator` it takes. The others are refused.
    split: Callable[[Content, ReadContext], Iterator[DataPart]] | None = None
    split_unread: Callable[[Content, ReadContext], Iterator[Part]] | None = None  # For a cluster, from a footer.
    is_binary: bool = False
    reads_any_text: bool = False  # Whether --format may name it for text that does not fit it.
    variant: Callable[[Content], "InputFormat"] | None = None  # What to read a file as when --format names this.
    # If `needs_survey`, the first files are opened ahead for these two functions.
    needs_survey: bool = False
    label_names: Callable[[Content], LabelNames] = lambda content: {}
    common_layout: Callable[[Sequence[Content]], object] = lambda contents: None  # For files too short to show theirs.


def data_parts(content: Content, pieces: Iterable[bytes], parser: Parser) -> Iterator[DataPart]:
    """Make parts of the successive pieces of a file's content. Each has the size that it took of the file itself."""
    done = 0
    for number, data in enumerate(filter(None, pieces)):
        size = len(data) if content.file.size is None else max(content.stream.tell() - done, 0)
        done += size
        yield DataPart(content.name, data, size, number > 0, parser)
