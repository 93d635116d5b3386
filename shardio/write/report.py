"""What a worker reports of a staged part, and how the driver turns the reports into errors, notices and a summary."""

import json
import shlex
from collections.abc import Collection, Container, Iterable
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from shardio.errors import InputError, listing
from shardio.format.schema import WORD_NAMES
from shardio.sources.formats.conllu import target_fields
from shardio.sources.formats.json import JSON_LAYOUT, JSON_LINES_LAYOUT
from shardio.sources.parts import Layout, Occurrence, Place, Remark
from shardio.sources.spans import find_span_field
from shardio.write import validate
from shardio.write.alignment import LengthAgreement
from shardio.write.options import Observer, WriteOptions
from shardio.write.validate import BadRecordError, Fault, KnownShape, ShapeClash, Shapes

_MOST_EXAMPLE_ITEMS = 200

Occurrences = dict[str, tuple[Occurrence, Place]]  # By what they count, their totals and first places.


@dataclass
class PartReport:
    """What a worker tells the driver about one part. Its places count from the part's first line.

    Attributes:
        name: The part's folder in the staging folder.
        size: As for `Part`.
        continues: As for `Part`.
        lines: How many lines or rows of input the part has.
        demoted: For each column whose values disagree in type, how they do.
        layouts: Each way in which the part's files were read, and the first such file.
        agreements: For each list column, how its lengths agree with those of the words.
        first_example: The first good record, with long lists and strings cut short.
        span_field: A field of that record which --spans could name.
        class_columns: The columns that look like one class for each example, and were not named as labels.
        resumed: Whether an earlier run had staged the part.
    """

    name: str = ""
    size: int = 0
    continues: bool = False
    examples: int = 0
    lines: int = 0
    shapes: Shapes = field(default_factory=dict)
    faults: list[tuple[Place, Fault]] = field(default_factory=list)
    demoted: dict[str, str] = field(default_factory=dict)
    layouts: dict[Layout, str] = field(default_factory=dict)
    occurrences: Occurrences = field(default_factory=dict)
    agreements: dict[str, LengthAgreement] = field(default_factory=dict)
    first_example: dict[str, Any] | None = None
    span_field: str | None = None
    class_columns: list[str] = field(default_factory=list)
    resumed: bool = False

    def add_remarks(self, remarks: Iterable[tuple[Remark, Place]]) -> None:
        for remark, place in remarks:
            if isinstance(remark, Layout):
                self.layouts.setdefault(remark, place.source)
            else:
                _add_occurrence(self.occurrences, remark, place)

    def keep_example(self, record: dict[str, Any]) -> None:
        self.span_field = find_span_field(record)
        self.first_example = {
            name: value[:_MOST_EXAMPLE_ITEMS] if isinstance(value, list | str) else value
            for name, value in record.items()
        }

    def encode(self) -> bytes:
        """The report as JSON, to be stored beside its part."""
        converted = {
            "layouts": [(astuple(layout), source) for layout, source in self.layouts.items()],
            "occurrences": [(astuple(occurrence), place) for occurrence, place in self.occurrences.values()],
            "agreements": {name: astuple(agreement) for name, agreement in self.agreements.items()},
        }
        return json.dumps(vars(self) | converted).encode()

    @classmethod
    def decode(cls, data: bytes) -> "PartReport":
        stored = json.loads(data)
        return replace(
            cls(**stored),
            shapes={name: KnownShape(shape, Place(*place)) for name, (shape, place) in stored["shapes"].items()},
            faults=[(Place(*place), fault) for place, fault in stored["faults"]],
            layouts={
                Layout(format, tuple(map(tuple, fields)), tuple(left_out), notice): source
                for (format, fields, left_out, notice), source in stored["layouts"]
            },
            occurrences={values[0]: (Occurrence(*values), Place(*place)) for values, place in stored["occurrences"]},
            agreements={
                name: LengthAgreement(words, equal, unequal, place and Place(*place))
                for name, (words, equal, unequal, place) in stored["agreements"].items()
            },
        )


class ReportReviewer:
    """Takes the reports in input order, gives their places true line numbers, and passes on or raises what they say.

    `settled` are the columns of the dataset that is appended to. No advice is given on what they should be.
    """

    def __init__(self, options: WriteOptions, observer: Observer, settled: Container[str] = ()) -> None:
        self._settled = settled
        self._options = options
        self._observer = observer
        self.examples = 0
        self._lines = 0  # Those of the current file, up to the end of the last part.
        self._shapes: Shapes = {}
        self._occurrences: Occurrences = {}
        self._agreements: dict[str, LengthAgreement] = {}
        self._first_example: dict[str, Any] = {}
        self._told_layouts: set[Layout] = set()
        self._told_notices: set[str] = set()

    def review(self, report: PartReport) -> None:
        """Raise the first fault that ends the write. If there is none, describe the part and add up its counts."""
        earlier = self._lines if report.continues else 0
        self._lines = earlier + report.lines
        if not self.examples:
            for name in report.class_columns:
                self._observer.looks_like_classes(name)
        self.examples += report.examples
        self._raise_faults(report, earlier)
        self.describe(report)
        for place, fault in report.faults:
            self._observer.skipped(place.after(earlier), validate.explain(fault, self._shapes))
        for name, why in report.demoted.items():
            self._observer.demoted(name, why)
        for occurrence, place in report.occurrences.values():
            _add_occurrence(self._occurrences, occurrence, place.after(earlier))
        for name, agreement in report.agreements.items():
            self._agreements.setdefault(name, LengthAgreement(agreement.words)).add(agreement, earlier)

    def describe(self, report: PartReport) -> None:
        """Tell what has not been told yet of how the input is read."""
        for layout, source in report.layouts.items():
            kind = Layout(layout.format, layout.fields)
            if kind not in self._told_layouts:
                self._told_layouts.add(kind)
                self._observer.reading(source, layout)
            if report.first_example and not self._first_example:
                self._first_example = report.first_example
                self._observer.first_example(report.first_example, report.span_field)
            for notice in (layout.notice, self._padding_notice(layout)):
                if notice and notice not in self._told_notices:
                    self._told_notices.add(notice)
                    self._observer.note(f"{source}: {notice}")

    def finish(self) -> None:
        """Tell what was counted over all parts."""
        for occurrence, place in self._occurrences.values():
            self._observer.counted(occurrence, place)
        is_json = not self._told_layouts.isdisjoint([JSON_LAYOUT, JSON_LINES_LAYOUT])
        if self.examples == 1 and is_json and _may_be_a_wrapper(self._first_example):
            self._observer.note("the input is one object, so one example. If it wraps many, unwrap it first")
        for name, agreement in self._agreements.items():
            if notice := agreement.notice(name, self._options.is_labels(name)):
                self._observer.note(notice)

    def _padding_notice(self, layout: Layout) -> str:
        """What to say of a treebank's fields that look like targets and are not labels, if there are any."""
        fields = {
            name: column
            for name, column in target_fields(layout).items()
            if not (self._options.is_labels(name) or name in self._settled or name in WORD_NAMES)
        }
        return explain_zero_padding(fields, has_heads="HEAD" in fields.values()) if fields else ""

    def _raise_faults(self, report: PartReport, earlier_lines: int) -> None:
        shapes = self._shapes
        for name, (shape, place) in report.shapes.items():
            if shapes.setdefault(name, KnownShape(shape, place.after(earlier_lines))).shape != shape:
                raise InputError(f"{place.after(earlier_lines)}: {validate.explain(ShapeClash(name, shape), shapes)}")
        if report.faults and not self._options.skip_bad:
            place, fault = report.faults[0]
            raise BadRecordError(f"{place.after(earlier_lines)}: {validate.explain(fault, shapes)}")


def explain_zero_padding(names: Collection[str], *, has_heads: bool = False) -> str:
    """The notice for columns that look like a model's targets, and are not labels."""
    root = " (as a head, 0 is the root)" if has_heads else ""
    return (
        f"{listing(names)} will be padded with 0, which a loss counts as a class{root}; for a model to predict, "
        f"give --labels {shlex.quote(','.join(names))}, which pads with -100"
    )


def _add_occurrence(totals: Occurrences, new: Occurrence, place: Place) -> None:
    earlier, first_place = totals.get(new.what, (replace(new, count=0), place))
    totals[new.what] = replace(new, count=earlier.count + new.count), first_place


def _may_be_a_wrapper(record: dict[str, Any]) -> bool:
    """Whether a record holds objects or lists, and has no list of words or numbers."""
    item_types = {type(item) for value in record.values() if isinstance(value, list) for item in value}
    is_nested = bool(item_types) or any(isinstance(value, dict) for value in record.values())
    return is_nested and item_types <= {dict, list}
