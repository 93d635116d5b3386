"""Staging: each part of the input is validated and stored as a small dataset with dictionaries of its own.

A staged part is named by a hash of its input and the options, so a write that is run again can reuse it.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, islice, repeat
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from shardio import __version__
from shardio.errors import InputError, ShardError
from shardio.format import manifest
from shardio.format.chunk import ABSENT, Array, Chunk, concat
from shardio.format.infer import Coder, infer
from shardio.format.manifest import Column
from shardio.format.schema import CODES, JSON, LABEL_PAD, join
from shardio.format.vocab import UNKNOWN, Vocab
from shardio.kernels import IS_COMPILED
from shardio.read.store import Store
from shardio.read.verify import check_file
from shardio.sources.formats.json import UnparsedLines
from shardio.sources.parts import Part, Records, subparts
from shardio.sources.scan import ColumnScanner
from shardio.storage.interface import Folder
from shardio.write import alignment, validate
from shardio.write.commit import Output
from shardio.write.executors import RunTasks
from shardio.write.options import Observer, WriteOptions
from shardio.write.report import PartReport, ReportReviewer
from shardio.write.shards import DataFile, DatasetBuilder, IndexEntries
from shardio.write.table import MANY_COLUMNS, Cells, ExampleTable, encode_blocks, is_sparse
from shardio.write.unify import explain_mixed_types

_PART_NAME = re.compile(r"[0-9]{5,}(-[0-9a-f]{32})?")
_REPORT = "report.json"
_REPORT_VERSION = 3  # Parts that were staged with another are not reused.
_NO_EXAMPLES = "the input holds no examples, so nothing was written"
_KINDS = {int: "numbers", float: "numbers", bool: "bools", str: "strings", dict: "objects", NoneType: "nulls"}
_TYPED_KINDS = {"numbers", "bools", "lists of numbers", "lists of bools", "lists of strings"}
_CLASS_NAMES = ("label", "labels", "intent", "class", "category", "sentiment")
_CLASS_SAMPLE = 2_000  # This many values of a column show whether it looks like classes.
_MOST_CLASSES = 300
_LONGEST_CLASS = 60


def stage_parts(
    parts: Iterable[Part], output: Output, options: WriteOptions, observer: Observer, run: RunTasks
) -> Iterator[Folder]:
    """Stage the parts in parallel, and yield the folders of those that hold examples, in order."""
    staging = output.staging
    leftovers: defaultdict[int, set[str]] = defaultdict(set)
    for name in filter(_PART_NAME.fullmatch, output.earlier_staged_names()):
        leftovers[int(name.partition("-")[0])].add(name)
    reviewer = ReportReviewer(options, observer, output.base.columns if output.base else ())
    resumed = []  # The number of examples in each part that is reused.
    tasks = ((part, number, staging, options) for number, part in enumerate(parts))
    for number, reports in enumerate(run(_stage_part, tasks)):
        for report in reports:
            reviewer.review(report)
            observer.parsed(report.size, report.examples)
            if report.examples:
                yield staging.scratch(report.name)
            if report.resumed:
                resumed.append(report.examples)
        # What an earlier run staged from another input is deleted as its replacement arrives.
        for name in leftovers.pop(number, set()) - {report.name for report in reports}:
            staging.scratch(name).remove_all()
    for name in chain.from_iterable(leftovers.values()):
        staging.scratch(name).remove_all()
    reviewer.finish()
    if resumed:
        observer.resumed(len(resumed), sum(resumed))
    if not reviewer.examples:  # A producer that failed upstream of a pipe must not replace a dataset with nothing.
        raise InputError(_NO_EXAMPLES)


def preview_parts(parts: Iterator[Part], options: WriteOptions, observer: Observer) -> bool:
    """Check and report the first part that has examples, and store nothing. Returns whether more input follows."""
    reviewer = ReportReviewer(options, observer)
    for part in parts:
        builder = PartBuilder(options)
        builder.add_runs(part.read())
        report = replace(builder.report, continues=part.continues)
        reviewer.describe(report)  # How the input was read may explain a fault.
        reviewer.review(report)
        observer.parsed(part.size, report.examples)
        if report.examples:
            reviewer.finish()
            return next(parts, None) is not None
    reviewer.finish()
    raise InputError(_NO_EXAMPLES)


def _stage_part(part: Part, number: int, staging: Folder, options: WriteOptions) -> list[PartReport]:
    """The task of one worker: stage each subpart, up to the first with a fault that ends the write."""
    reports = []
    for index, subpart in enumerate(subparts(part)):
        identity = (__version__, _REPORT_VERSION, index, subpart.key(), options)
        key = hashlib.sha256(ascii(identity).encode()).hexdigest()
        name = f"{number:05}-{key[:32]}"
        report = _load_report(staging.scratch(name)) or _stage(subpart, staging.scratch(name), options)
        reports.append(replace(report, name=name, size=subpart.size, continues=subpart.continues))
        if report.faults and not options.skip_bad:
            break
    return reports


def _stage(part: Part, folder: Folder, options: WriteOptions) -> PartReport:
    """Write the part's dataset, and then its report, which shows that the part is complete."""
    builder = PartBuilder(options)
    builder.add_runs(part.read())
    report = builder.report
    if report.faults and not options.skip_bad:
        return report
    folder.make()  # Nothing is deleted first, since another run of the same task may have just finished here.
    if report.examples:
        builder.write(folder)
    data = report.encode()
    folder.write(_REPORT, hashlib.sha256(data).digest() + data)
    return report


def _load_report(folder: Folder) -> PartReport | None:
    """The report of a part that an earlier run left whole. Staging is never synced, so every byte is checked."""
    try:
        content = folder.read(_REPORT)
        digest, data = content[:32], content[32:]
        if hashlib.sha256(data).digest() != digest:
            return None
        store = Store(folder)
        for file in store.manifest.files():
            check_file(store, file)
    except ShardError:
        return None
    return replace(PartReport.decode(data), resumed=True)


class _RareValues(NamedTuple):
    """The values of a field that few records have, still as Python objects, and the rows that have them."""

    rows: list[int]
    values: list[Any]


_Fields = dict[str, Chunk | _RareValues]


class PartBuilder:
    """Validates the records of one part, collects them by column, and writes them as a dataset."""

    def __init__(self, options: WriteOptions) -> None:
        self.report = PartReport()
        self._options = options
        self._sizes: list[int] = []
        self._coders: dict[str, Coder] = {}
        self._scanner = ColumnScanner(MANY_COLUMNS) if IS_COMPILED else None  # With more, some may be sparse.
        self._columns: dict[str, _ColumnBuffer] = {}
        # For each column, how many of its strings were searched for a well-known tag, and whether one was found.
        self._tag_searches: dict[str, tuple[int, bool]] = {}

    def add_runs(self, runs: Iterable[Records]) -> None:
        """Add runs, up to the first with a fault that ends the write."""
        for run in runs:
            self.add_run(run)
            if self.report.faults and not self._options.skip_bad:
                return
        named = self._options.named_labels
        self.report.class_columns = [
            name
            for name, buffer in self._columns.items()
            if name not in named and _look_like_classes(name, buffer.first_json_values(_CLASS_SAMPLE))
        ]

    def add_run(self, run: Records) -> None:
        """Add the good records of a run, and report the others."""
        report = self.report
        report.add_remarks(run.remarks)
        fields, sizes = self._all_fields(run), run.sizes
        good: Sequence[int] = range(len(sizes))
        if fields is None or not self._are_valid(fields, run):
            records = list(run.records)
            validate.learn_shapes(run, report.shapes)
            faults = [validate.find_fault(record, report.shapes, self._options.is_labels) for record in records]
            report.faults += [(run.place(index), fault) for index, fault in enumerate(faults) if fault]
            if fields is None or any(faults):
                good = [index for index, fault in enumerate(faults) if not fault]
                sizes = [sizes[index] for index in good]
                fields = self._split_fields([records[index] for index in good], run)
        if good and not report.examples:
            report.keep_example(run.records[good[0]])
        alignment.count_agreement(
            _chunks(fields), self._options.is_labels, lambda row: run.place(good[row]), report.agreements
        )
        self._keep(fields, sizes, run.lines)

    def write(self, folder: Folder) -> None:
        """Write the records as a dataset of one shard, in a folder that exists."""
        examples = len(self._sizes)
        columns, vocabs, dense, sparse = [], {}, {}, []
        for number, (name, buffer) in enumerate(self._columns.items()):
            rows, chunk = buffer.finish(examples)
            optional = rows is not None or chunk.missing is not None
            column = Column.of(name, chunk.type, labels=self._options.is_labels(name), optional=optional)
            if chunk.type.item == "int" and chunk.values.min(initial=0) == LABEL_PAD:
                column = replace(column, pad=LABEL_PAD)  # This is a proposal, which is settled over all parts.
            columns.append(column)
            if chunk.type == CODES:
                vocabs[name], chunk = _code_by_frequency(chunk, buffer.coder.words(), column.kind == "labels")
            elif chunk.type == JSON and (kinds := _mixed_kinds(chunk)):
                self.report.demoted[name] = explain_mixed_types(kinds)
            if optional and is_sparse(len(chunk.present_rows()), examples, len(self._columns)):
                sparse.append(Cells.of(number, chunk, rows))
            else:
                dense[number] = chunk if rows is None else chunk.spread(rows, examples)

        table = ExampleTable.of(np.array(self._sizes), dense, sparse)
        entries, shard = IndexEntries(len(columns)), DataFile(folder)
        shard.write(map(entries.add_block, encode_blocks(table, columns, self._options.shard_size)))
        dataset = DatasetBuilder(folder, columns)
        dataset.extend(entries)
        shards = [shard.publish_shard(0, examples, len(entries.examples))]
        folder.write(manifest.NAME, dataset.finish(shards, vocabs).encode())

    def _all_fields(self, run: Records) -> _Fields | None:
        """The records of a run by field, or None unless all are objects. JSON lines are scanned, if they can be."""
        if self._scanner and isinstance(run.records, UnparsedLines):
            chunks = self._scanner.scan(run.records, partial(self._coder, run))
            if chunks is not None:
                return dict(chunks)
        records = list(run.records)
        return self._split_fields(records, run) if set(map(type, records)) == {dict} else None

    def _coder(self, run: Records, name: str) -> Coder:
        """The dictionary of a field that this run has."""
        if name not in self._coders:
            validate.limit_columns(len(self._coders) + 1, name, run.place(0).source)
            self._coders[name] = Coder()
        return self._coders[name]

    def _split_fields(self, records: list[dict[str, Any]], run: Records) -> _Fields:
        """The records by field, in the order of first appearance. Rare values have their rows in the part."""
        fields: _Fields = {}
        rare: dict[str, _RareValues] = {}
        counts = Counter(chain.from_iterable(records))
        for name, count in counts.items():
            coder = self._coder(run, name)
            if is_sparse(count, len(records), len(counts)):
                fields[name] = rare[name] = _RareValues([], [])
            else:
                fields[name] = infer(list(map(dict.get, records, repeat(name), repeat(ABSENT))), coder)
        if rare:
            for row, record in enumerate(records, len(self._sizes)):
                for name in record.keys() & rare.keys():
                    rare[name].rows.append(row)
                    rare[name].values.append(record[name])
        return fields

    def _are_valid(self, fields: _Fields, run: Records) -> bool:
        chunks, is_labels = _chunks(fields), self._options.is_labels
        rare = {name: found.values for name, found in fields.items() if isinstance(found, _RareValues)}
        if rare and any(alignment.misaligned_tags(record, is_labels) for record in run.records):
            return False
        if alignment.may_have_misaligned_tags(chunks, is_labels, self._has_known_tag):
            return False
        return validate.columns_are_valid(chunks, rare, run, self.report.shapes)

    def _has_known_tag(self, name: str) -> bool:
        """Whether a column has had a well-known tag. Each of its strings is looked at only once."""
        words = self._coders[name].codes
        seen, found = self._tag_searches.get(name, (0, False))
        found = found or any(map(alignment.is_known_tag, islice(reversed(words), len(words) - seen)))
        self._tag_searches[name] = len(words), found
        return found

    def _keep(self, fields: _Fields, sizes: Sequence[int], lines: int) -> None:
        for name, found in fields.items():
            if name not in self._columns:
                self._columns[name] = _ColumnBuffer(self._coders[name])
            self._columns[name].add(found, len(self._sizes))
        self._sizes += sizes
        self.report.examples += len(sizes)
        self.report.lines += lines


class _ColumnBuffer:
    """One column of a part so far. It holds nothing for the runs that lack the field.

    Rare values are gathered over many runs and converted together, since a conversion has a high fixed cost.
    """

    def __init__(self, coder: Coder) -> None:
        self.coder = coder
        self._rows: list[Sequence[int]] = []
        self._chunks: list[Chunk] = []
        self._rare = _RareValues([], [])

    def add(self, found: Chunk | _RareValues, first_row: int) -> None:
        """Add the field's values in a run that begins at this row."""
        if isinstance(found, Chunk):
            self._convert_rare()
            self._rows.append(range(first_row, first_row + len(found)))
            self._chunks.append(found)
        else:
            self._rare.rows.extend(found.rows)
            self._rare.values.extend(found.values)

    def first_json_values(self, count: int) -> list[Any]:
        """Up to `count` values of the runs in which the column has no typed array."""
        runs = (chunk.filled_values() for chunk in self._chunks if chunk.type == JSON)
        return list(islice(chain.from_iterable(runs), count))

    def finish(self, examples: int) -> tuple[Array | None, Chunk]:
        """The rows that the column covers, or None if it covers all examples, and their values under one type."""
        self._convert_rare()
        chunks, self._chunks = self._chunks, []
        type = reduce(join, (chunk.type for chunk in chunks))
        if type.item == "float" and not all(chunk.fits_float() for chunk in chunks):
            type = JSON
        words = self.coder.words()
        joined = concat([chunk.cast(type, words) for chunk in chunks])
        if len(joined) == examples:
            return None, joined
        return np.fromiter(chain.from_iterable(self._rows), np.int64, len(joined)), joined

    def _convert_rare(self) -> None:
        if self._rare.rows:
            self._rows.append(self._rare.rows)
            self._chunks.append(infer(self._rare.values, self.coder))
            self._rare = _RareValues([], [])


def _chunks(fields: _Fields) -> dict[str, Chunk]:
    return {name: found for name, found in fields.items() if isinstance(found, Chunk)}


def _code_by_frequency(chunk: Chunk, words: Array, are_labels: bool) -> tuple[Vocab, Chunk]:
    """A column's vocabulary, commonest first, and its codes in that. Words of skipped records alone are dropped."""
    old_codes = chunk.values.astype(np.intp)  # Otherwise both bincount and take would convert them.
    counts = np.bincount(old_codes, minlength=len(words))
    used = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    if are_labels:  # Ties go by spelling, as in a whole dataset, since an order that all parts share is kept.
        used = np.array(sorted(used.tolist(), key=lambda code: (-counts[code], words[code])), np.int64)
    vocab = Vocab(words[used].tolist(), kind="labels" if are_labels else "words", counts=counts[used])
    if not are_labels:  # The ids of words begin with padding, and then <unk>, wherever its count would put it.
        used = used[np.argsort(words[used] != UNKNOWN, kind="stable")]
    new_codes = np.zeros(len(words), np.min_scalar_type(len(vocab)))
    new_codes[used] = np.arange(len(vocab) - len(used), len(vocab))
    return vocab, replace(chunk, values=new_codes.take(old_codes))


def _look_like_classes(name: str, values: list[Any]) -> bool:
    """Whether the values are a few short strings. They must also repeat, unless the name speaks for classes."""
    if set(map(type, values)) != {str}:
        return False
    distinct = set(values)
    most = _MOST_CLASSES if name in _CLASS_NAMES else min(_MOST_CLASSES, len(values) // 2)
    return len(distinct) <= most and max(map(len, distinct)) <= _LONGEST_CLASS


def _mixed_kinds(chunk: Chunk) -> list[str]:
    """The kinds of value in a JSON column, if there are several and one of them alone would make a typed array."""
    values = chunk.filled_values().tolist()
    kinds = {_KINDS.get(found, "lists") for found in set(map(type, values))}
    if "lists" in kinds:
        item_types = {type(value[0]) for value in values if isinstance(value, list) and value}
        if item_types:
            kinds = (kinds - {"lists"}) | {f"lists of {_KINDS.get(found, 'lists')}" for found in item_types}
    return sorted(kinds) if len(kinds) > 1 and kinds & _TYPED_KINDS else []
