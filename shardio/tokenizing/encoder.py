"""`Encoder`, which turns a batch of records into rows of a model's inputs, and its simplest kind, for raw text.

A piece is one token of the model's tokenizer.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any, ClassVar, Literal

from shardio.errors import InputError
from shardio.format.manifest import TokenizerRecord
from shardio.format.schema import LABEL_PAD
from shardio.parallel import map_on_threads
from shardio.sources.parts import BadRecord, Occurrence, Place
from shardio.tokenizing.tokenizer import TokenizerSettings

OverlongExample = Literal["error", "truncate", "split"]
Fields = Mapping[str, Any]
Pieces = dict[str, list[Any]]  # Columns that have an item for each piece of one example, or of one row.

# An encoder counts these things, as an `Occurrence` each.
TRUNCATED = "examples are truncated"
DROPPED_PIECES = "pieces are dropped by truncation"
DROPPED_WORDS = "words are dropped by truncation"
LEFT_UNLABELLED = "examples are left with no label by truncation"
SPLIT = "examples have more pieces than the model takes, and are each stored as several"


@dataclass(frozen=True, kw_only=True)
class Encoder(ABC):
    """Tokenizes the `column` of records. It is picklable, and its repr tells it from one that gives other rows.

    Attributes:
        max_length: The most pieces in a row, special ones included. None sets no limit.
        overlong: What to do with a longer example.
    """

    settings: TokenizerSettings
    column: str
    max_length: int | None = None
    overlong: OverlongExample = "error"
    _adds_special_pieces: ClassVar[bool] = True

    @property
    def inputs(self) -> list[str]:
        """The fields that are read."""
        return [self.column]

    @property
    def outputs(self) -> list[str]:
        """The columns that the model takes."""
        return ["input_ids", *self.label_columns]

    @property
    def label_columns(self) -> list[str]:
        """Those of the outputs that hold labels."""
        return []

    @property
    def record(self) -> TokenizerRecord:
        """What a dataset of these rows records of their origin."""
        return self.settings.record

    def encode(
        self, records: Sequence[Fields | BadRecord], places: Sequence[Place], threads: int = 1
    ) -> Iterator[tuple[int, dict[str, Any] | BadRecord | Occurrence]]:
        """Yields the rows of each record, or else its fault, and what is to be counted. Each has the record's index."""
        prepared = [self._prepare_safely(record) for record in records]
        good = [item for item in prepared if not isinstance(item, BadRecord)]
        shares = [good[len(good) * n // threads : len(good) * (n + 1) // threads] for n in range(threads)]
        backend = self.settings.backend(post_processes=self._adds_special_pieces)
        encodings = chain.from_iterable(list(map_on_threads(partial(self._run, backend), shares, threads)))
        for index, item in enumerate(prepared):
            if isinstance(item, BadRecord):
                yield index, item
                continue
            for result in self._rows(item, next(encodings), places[index]):
                yield index, result

    @abstractmethod
    def _prepare(self, record: Fields) -> Any:
        """Returns what `_run` and `_rows` need of a record, or a `BadRecord`."""

    @abstractmethod
    def _run(self, backend: Any, prepared: list[Any]) -> list[Any]:
        """Runs the tokenizer on a batch, and returns a `tokenizers.Encoding` for each item."""

    @abstractmethod
    def _rows(self, prepared: Any, encoding: Any, place: Place) -> Iterator[dict[str, Any] | Occurrence]:
        """Yields the rows of one example, and what is to be counted of it."""

    def _prepare_safely(self, record: Fields | BadRecord) -> Any:
        try:
            return record if isinstance(record, BadRecord) else self._prepare(record)
        except UnicodeEncodeError as error:  # JSON can spell half of a surrogate pair, which no tokenizer takes.
            return BadRecord(f"field {self.column!r} holds {error.object[error.start]!a}, which is no character")

    def _fit(self, pieces: Pieces, place: Place) -> Iterator[Pieces | Occurrence]:
        """Yields an example as rows of at most `max_length` pieces, each with the special pieces around it."""
        length = len(pieces["input_ids"])
        if self.max_length is None or length <= self.max_length:
            yield pieces
            return
        if self.overlong == "error":
            raise InputError(
                f"{place} has {length:,} pieces, over max_length={self.max_length}: "
                "choose overlong='split', which keeps every word, or overlong='truncate'"
            )
        # The example's own pieces run from `first` to `end`, and the special pieces are before and after them.
        before, after = self._special_counts()
        first, end, room = before, length - after, self.max_length - before - after
        if self.overlong == "truncate":
            cuts = [first, first + room]
            yield from self._count_losses(pieces, first + room)
        else:
            cuts = self._cuts(pieces, first, end, room)
            yield Occurrence(SPLIT)
        for start, stop in pairwise(cuts):
            yield {name: values[:first] + values[start:stop] + values[end:] for name, values in pieces.items()}

    def _special_counts(self) -> tuple[int, int]:
        """Returns how many special pieces begin each row, and how many end it."""
        return (len(self.settings.before), len(self.settings.after)) if self._adds_special_pieces else (0, 0)

    def _cuts(self, pieces: Pieces, first: int, end: int, room: int) -> list[int]:
        """Returns the bounds of the rows of a split example, from `first` to `end` and at most `room` apart."""
        return [*range(first, end, room), end]

    def _count_losses(self, pieces: Pieces, cut: int) -> Iterator[Occurrence]:
        """Counts what an example loses if it is truncated before the piece at `cut`."""
        yield Occurrence(TRUNCATED)
        yield Occurrence(DROPPED_PIECES, len(pieces["input_ids"]) - self._special_counts()[1] - cut)
        labels = [pieces[name] for name in self.label_columns]
        if any(map(has_label, labels)) and not any(has_label(values[:cut]) for values in labels):
            yield Occurrence(LEFT_UNLABELLED)


def has_label(labels: list[Any]) -> bool:
    """Whether a loss would count any of these labels."""
    return labels.count(LABEL_PAD) < len(labels)


def explain_wrong_type(name: str, record: Fields, wanted: str) -> BadRecord:
    """The fault of a record whose field does not hold what is `wanted`."""
    if record.get(name) is None:
        return BadRecord(f"field {name!r} is missing or null")
    return BadRecord(f"field {name!r} must be {wanted}, not {record[name]!r:.60}")


@dataclass(frozen=True, kw_only=True)
class TextEncoder(Encoder):
    """Gives the `input_ids` of a string, with the tokenizer's special pieces, and an EOS if it puts none last.

    A tokenizer that closes a text itself, as those of BERT and T5 do, belongs to a model that would attend to padding.
    So its rows have an `attention_mask` too. A decoder needs none, and its rows can then be packed.
    """

    @property
    def outputs(self) -> list[str]:
        return ["input_ids", "attention_mask"] if self.settings.after else ["input_ids"]

    def _prepare(self, record: Fields) -> str | BadRecord:
        text = record.get(self.column)
        if not isinstance(text, str):
            return explain_wrong_type(self.column, record, "a string")
        text.encode()  # This raises for a lone surrogate, which `_prepare_safely` reports.
        return text

    def _run(self, backend: Any, prepared: list[str]) -> list[Any]:
        return list(backend.encode_batch_fast(prepared))

    def _rows(self, prepared: str, encoding: Any, place: Place) -> Iterator[Pieces | Occurrence]:
        input_ids = encoding.ids
        input_ids += self.settings.final_eos
        mask = {"attention_mask": [1] * len(input_ids)} if self.settings.after else {}
        return self._fit({"input_ids": input_ids, **mask}, place)
