"""The first phase of a write: one part of the input becomes a small dataset with dictionaries of its own."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain, repeat
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np

from shardio import __version__
from shardio.errors import ShardError
from shardio.format import manifest
from shardio.format.chunk import ABSENT, Array, Chunk, concat
from shardio.format.infer import Coder, infer
from shardio.format.manifest import Column, ShardFile
from shardio.format.schema import CODES, JSON, join
from shardio.format.vocab import Vocab
from shardio.read.store import Store
from shardio.read.verify import check_file
from shardio.sources.parts import Part, Place, Records, subparts
from shardio.sources.scan import ColumnScanner
from shardio.storage.local import Folder
from shardio.write import checks
from shardio.write.builder import Builder, DataFile, Entries
from shardio.write.cut import cut_blocks
from shardio.write.options import WriteOptions
from shardio.write.survey import disagreement

PART_NAME = re.compile(r"[0-9]{5,}(-[0-9a-f]{32})?")
_REPORT = "report.json"
_KINDS = {int: "numbers", float: "numbers", bool: "bools", str: "strings", dict: "objects", NoneType: "nulls"}
_is_list = list.__instancecheck__


@dataclass
class Report:
    """What the driver needs to know of a staged part. Its places count from the part's first line."""

    name: str = ""
    size: int = 0
    continues: bool = False
    examples: int = 0
    lines: int = 0
    shapes: checks.Shapes = field(default_factory=dict)
    faults: list[tuple[Place, checks.Fault]] = field(default_factory=list)
    demoted: dict[str, str] = field(default_factory=dict)  # the columns whose types disagree, and how
    resumed: bool = False


class Stage:
    """Collects one part's records as columns."""

    def __init__(self, options: WriteOptions) -> None:
        self.report = Report()
        self._options = options
        self._runs: list[tuple[int, dict[str, Chunk]]] = []
        self._sizes: list[int] = []
        self._coders: defaultdict[str, Coder] = defaultdict(Coder)

    def read(self, runs: Iterable[Records]) -> None:
        """Add runs, up to the first whose fault ends the write."""
        for batch, chunks in ColumnScanner(self._coders.__getitem__).batches(runs):
            if chunks is not None and checks.looks_sound(chunks, batch, self.report.shapes):
                self._keep(chunks, [size for run in batch for size in run.sizes], sum(run.lines for run in batch))
                continue
            for run in batch:
                self.add(run)
                if self.report.faults and not self._options.skip_bad:
                    return

    def add(self, run: Records) -> None:
        """Take the good records of a run, and report the others."""
        records, sizes = list(run.records), run.sizes
        chunks = self._columns(records, run) if set(map(type, records)) == {dict} else None
        if chunks is None or not checks.looks_sound(chunks, [run], self.report.shapes):
            checks.learn_shapes(run, self.report.shapes)
            faults = [checks.fault(record, self.report.shapes) for record in records]
            self.report.faults += [(run.place(index), fault) for index, fault in enumerate(faults) if fault]
            if chunks is None or any(faults):
                good = [index for index, fault in enumerate(faults) if not fault]
                records, sizes = [records[index] for index in good], [sizes[index] for index in good]
                chunks = self._columns(records, run)
        self._keep(chunks, sizes, run.lines)

    def write(self, folder: Folder) -> None:
        columns, chunks, vocabs = [], [], {}
        for name in dict.fromkeys(chain.from_iterable(run for _, run in self._runs)):
            chunk = self._whole_column(name)
            labels = self._options.is_labels(name)
            columns.append(Column.of(name, chunk.type, labels=labels, optional=chunk.missing is not None))
            if chunk.type == CODES:
                vocabs[name], chunk = _by_frequency(chunk, self._coders[name].words(), columns[-1].kind)
            elif chunk.type == JSON and (kinds := _clashing_kinds(chunk)):
                self.report.demoted[name] = disagreement(kinds)
            chunks.append(chunk)
        folder.make()  # nothing is deleted first: another run of the same task may have ended here just now
        builder, entries, shard = Builder(folder, columns), Entries.of(columns), DataFile(folder)
        for block in cut_blocks(chunks, np.array(self._sizes), self._options.shard_size):
            shard.write(entries.lay(block))
        builder.extend(entries)
        shards = [ShardFile(*shard.publish(0, "shard"), len(self._sizes), len(entries.examples))]
        folder.write(manifest.NAME, builder.finish(shards, vocabs).encode())

    def _keep(self, chunks: dict[str, Chunk], sizes: Sequence[int], lines: int) -> None:
        self._runs.append((len(sizes), chunks))
        self._sizes += sizes
        self.report.examples += len(sizes)
        self.report.lines += lines

    def _columns(self, records: list[dict[str, Any]], run: Records) -> dict[str, Chunk]:
        chunks = {}
        for name in dict.fromkeys(chain.from_iterable(records)):
            if name not in self._coders:
                checks.limit_columns(len(self._coders) + 1, name, run.place(0).source)
            chunks[name] = infer(list(map(dict.get, records, repeat(name), repeat(ABSENT))), self._coders[name])
        return chunks

    def _whole_column(self, name: str) -> Chunk:
        chunks = [run[name] if name in run else Chunk.absent(rows) for rows, run in self._runs if rows]
        type = reduce(join, (chunk.type for chunk in chunks))
        if type.item == "float" and not all(chunk.fits_float() for chunk in chunks):
            type = JSON
        words = self._coders[name].words()
        return concat([chunk.cast(type, words) for chunk in chunks])


def _by_frequency(chunk: Chunk, words: Array, kind: str) -> tuple[Vocab, Chunk]:
    """Also drops the words that only skipped records had."""
    counts = np.bincount(chunk.values, minlength=len(words))
    used = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    if kind == "labels":  # as in a whole dataset, since an order that all parts share is kept
        used = np.array(sorted(used.tolist(), key=lambda code: (-counts[code], words[code])), np.int64)
    vocab = Vocab(words[used].tolist(), kind="labels" if kind == "labels" else "words", counts=counts[used])
    return vocab, replace(chunk, values=vocab.lookup(words).astype(np.int32).take(chunk.values))


def _clashing_kinds(chunk: Chunk) -> list[str]:
    """What the rows of a JSON column hold, if that differs and some of them would have made a typed array."""
    values = (chunk.values if chunk.missing is None else chunk.values[chunk.missing == 0]).tolist()
    kinds = {_KINDS.get(found, "lists") for found in set(map(type, values))}
    if "lists" in kinds and (firsts := set(map(type, map(itemgetter(0), filter(None, filter(_is_list, values)))))):
        kinds = kinds - {"lists"} | {f"lists of {_KINDS.get(first, 'lists')}" for first in firsts}
    typed = kinds & {"numbers", "bools", "lists of numbers", "lists of bools", "lists of strings"}
    return sorted(kinds) if typed and len(kinds) > 1 else []


def stage_part(part: Part, number: int, staging: Folder, options: WriteOptions) -> list[Report]:
    """Stage each piece of a part, up to the first whose fault ends the write."""
    reports: list[Report] = []
    for piece in subparts(part):
        reports.append(_stage_piece(piece, number, len(reports), staging, options))
        if reports[-1].faults and not options.skip_bad:
            break
    return reports


def _stage_piece(part: Part, number: int, piece: int, staging: Folder, options: WriteOptions) -> Report:
    """Unless an earlier run left it whole."""
    key = hashlib.sha256(ascii((__version__, piece, part.key(), options)).encode()).hexdigest()
    name = f"{number:05}-{key[:32]}"
    folder = staging.scratch(name)
    if report := _staged_earlier(folder):
        return replace(report, size=part.size, continues=part.continues, resumed=True)
    stage = Stage(options)
    stage.read(part.read())
    if stage.report.faults and not options.skip_bad:
        return replace(stage.report, continues=part.continues)
    folder.make()
    if stage.report.examples:
        stage.write(folder)
    report = replace(stage.report, name=name, size=part.size, continues=part.continues)
    data = json.dumps(vars(report)).encode()
    folder.write(_REPORT, hashlib.sha256(data).digest() + data)
    return report


def _staged_earlier(folder: Folder) -> Report | None:
    """Staging is never synced, so a power cut may have left anything: every byte is checked."""
    try:
        data = folder.read(_REPORT)
        if hashlib.sha256(data[32:]).digest() != data[:32]:
            return None
        report = Report(**json.loads(data[32:]))
        store = Store(folder)
        for file in store.manifest.files():
            check_file(store, file)
    except (ShardError, TypeError):
        return None
    report.shapes = {name: (shape, Place(*place)) for name, (shape, place) in report.shapes.items()}
    report.faults = [(Place(*place), fault) for place, fault in report.faults]
    return report
