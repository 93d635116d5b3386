"""Tokenizes the parts of a write's input on their way to the writer, in the workers that parse them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from shardio.errors import InputError, listing
from shardio.format.schema import NO_TAG, is_label_name
from shardio.sources.options import SourceOptions
from shardio.sources.parts import BadRecord, Layout, Occurrence, Part, Place, Records, converted, put_back
from shardio.tokenizing.chats import ChatEncoder
from shardio.tokenizing.encoder import Encoder, Fields, TextEncoder
from shardio.tokenizing.fields import FieldChoice, is_small
from shardio.tokenizing.messages import COMPLETION, PROMPT
from shardio.tokenizing.tokenizer import TokenizerSettings
from shardio.tokenizing.words import LabelMapping, WordEncoder

_SAMPLE_RECORDS = 2_000
_SAMPLE_PARTS = 8  # This many parts are searched for a first good record.
_FOREIGN_LABELS = (
    "lists in 'labels' are stored as they are, and a language model would take them for its next tokens: "
    "if they are classes, give them another name, as with --rename labels=classes"
)


def tokenize_parts(
    parts: Iterator[Part], tokenizer: Any, options: SourceOptions, workers: int
) -> tuple[Iterator[Part], "RecordTokenizer"]:
    """Returns parts that hold a model's inputs in place of these, and the conversion, which the first records decide.

    The `tokenizer` must be loaded. `workers` is the number of local processes that the write may use.
    """
    first: list[Part] = []
    sample: list[Fields] = []
    for part in islice(parts, _SAMPLE_PARTS):
        first.append(part)
        if sample := options.run(_read_sample, part):
            break
    wanted = [options.rename.get(name, name) for name in options.fields or ()]
    choice = FieldChoice.of(sample, options.labels, wanted)
    encoder = _make_encoder(tokenizer, choice)
    if clashes := [name for name in choice.kept if name in encoder.outputs]:
        raise InputError(
            f"the input has a field {listing(clashes)}, and the tokenizer makes one of that name: "
            "give it another with --rename, or leave it out with --fields"
        )

    # Each part is tokenized in a worker process. Together they run two threads for each core, so that no core is idle
    # when few parts are left. A lone part stays in this process, where the tokenizer runs threads of its own.
    first += islice(parts, max(workers - len(first), 0))
    threads = max(2 * workers // len(first), 1) if len(first) > 1 else 1
    conversion = RecordTokenizer(encoder, choice, threads)
    return (converted(part, conversion) for part in put_back(first, parts)), conversion


def _read_sample(part: Part) -> list[Fields]:
    records = (record for run in part.read() for record in run.records if isinstance(record, dict))
    return list(islice(records, _SAMPLE_RECORDS))


def _make_encoder(tokenizer: Any, choice: FieldChoice) -> Encoder:
    settings = TokenizerSettings.of(tokenizer, for_words=choice.content == "words")
    if choice.content == "text":
        return TextEncoder(settings=settings, column=choice.column)
    if choice.content == "messages":
        return ChatEncoder.of(
            tokenizer, settings=settings, column=choice.column, has_prompts=choice.column == COMPLETION
        )
    tags = []
    for name, holds_strings in choice.tags.items():
        mapping = LabelMapping(name, "labels" if len(choice.tags) == 1 else name)
        tags.append(mapping._replace(no_label=NO_TAG) if holds_strings else mapping)
    return WordEncoder(
        settings=settings,
        column=choice.column,
        tags=tuple(tags),
        max_length=settings.model_max_length,
        overlong="split",
    )


@dataclass(frozen=True)
class RecordTokenizer:
    """Converts runs of records into runs of a model's inputs. The work on each run is shared by `threads` threads."""

    encoder: Encoder
    choice: FieldChoice
    threads: int = field(repr=False)

    @property
    def tags(self) -> tuple[LabelMapping, ...]:
        """The columns of tags, with their names in the input and in the dataset."""
        return self.encoder.tags if isinstance(self.encoder, WordEncoder) else ()

    def __call__(self, run: Records) -> Records:
        records = list(map(self._check, run.records))
        places = list(map(run.place, range(len(records))))
        if self.choice.undecided:
            self._refuse_late_tags(records, places)
        remarks = run.revised_remarks(self._describe)
        outputs, kept = self.encoder.outputs, self.choice.kept
        known = {*self.encoder.inputs, *kept, *self.choice.redundant, *self.choice.large}
        rows: list[Any] = []
        origins: list[int] = []
        for index, row in self.encoder.encode(records, places, self.threads):
            if isinstance(row, Occurrence):
                remarks.append((row, places[index]))
                continue
            if isinstance(row, dict):
                record = records[index]
                row = {name: row[name] for name in outputs} | {name: record[name] for name in kept if name in record}
                for name in sorted(record.keys() - known):
                    if name not in row and not isinstance(record[name], list) and is_small([record[name]]):
                        row[name] = record[name]
                    else:
                        what = f"values of {name!r}, which the first records lack, are not stored"
                        remarks.append((Occurrence(what), places[index]))
                if "labels" not in outputs and isinstance(row.get("labels"), list):
                    remarks.append((Occurrence(_FOREIGN_LABELS), places[index]))
            rows.append(row)
            origins.append(index)
        sizes = [run.sizes[index] for index in origins]
        return Records(rows, sizes, lambda row: places[origins[row]], run.lines, remarks)

    def _check(self, record: Any) -> Any:
        """Returns the record, or a `BadRecord` if it has nothing to tokenize."""
        if isinstance(record, BadRecord) or (isinstance(record, dict) and self.encoder.column in record):
            return record
        return BadRecord(f"the record has no field {self.encoder.column!r} to tokenize")

    def _refuse_late_tags(self, records: list[Any], places: list[Place]) -> None:
        """Raises for tags that the first records did not show. They are no bad records, which could be skipped."""
        for record, place in zip(records, places, strict=True):
            if isinstance(record, dict) and (name := self.choice.find_late_tags(record)):
                raise InputError(
                    f"{place}: field {name!r} has an item for each word, but it has no value in the first records, "
                    "which decide what the tags are: put a record with tags first, leave the field out with --fields, "
                    "or write without a tokenizer and then use tokenize"
                )

    def _describe(self, layout: Layout) -> Layout:
        """Returns a layout that tells what is tokenized, kept and dropped."""
        choice, origins = self.choice, dict(layout.fields)

        def origin(name: str) -> str:
            return origins.get(name, repr(name))

        content = [PROMPT, COMPLETION] if choice.column == COMPLETION else [choice.column]
        fields = [("input_ids", " and ".join(map(origin, content)))]
        fields += [("labels", "the assistant's turns")] if choice.content == "messages" else []
        fields += [(tags.output, origin(tags.column)) for tags in self.tags]
        fields += [(name, origin(name)) for name in choice.kept]
        stored = {found for _, found in fields}  # CoNLL-U gives one column as both `tag` and `upos`.
        dropped = [name for name in (*choice.redundant, *choice.large) if origin(name) not in stored]
        notices = [layout.notice] if layout.notice else []
        if missed := [name for name in dropped if name in choice.large or is_label_name(name)]:
            notices.append(f"the tokens are stored without {listing(missed)}: --fields chooses what to keep")
        return replace(
            layout,
            format=f"{layout.format}, for the tokenizer {self.encoder.settings.record.name}",
            fields=tuple(fields),
            left_out=(*map(origin, dropped), *layout.left_out),
            notice="; ".join(notices),
        )
