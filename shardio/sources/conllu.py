"""CoNLL-U, and its kin whose columns are known too: CoNLL-U Plus, CoNLL-X and CoNLL-2009."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from shardio.sources.columns import share
from shardio.sources.encoding import text_lines
from shardio.sources.parts import BadRecord, Records
from shardio.sources.sentences import BLANK, METADATA, SENTENCE_END, cells, choose, records_of, sample

_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_COLUMNS_2009 = (
    *("id", "form", "lemma", "plemma", "pos", "ppos", "feat", "pfeat"),
    *("head", "phead", "deprel", "pdeprel", "fillpred", "pred"),
)  # and one more for each predicate of the sentence
_WORD_ID = re.compile(r"\d+(?:[-.]\d+)?")
_EXTRA_ID = re.compile(r"[0-9]+[-.][0-9]+")  # a range of words, or an empty node


@dataclass(frozen=True)
class Conllu:
    columns: tuple[str, ...]
    tag: str
    fields: tuple[str, ...]
    record_end: ClassVar = SENTENCE_END

    @classmethod
    def learn(cls, lines: Sequence[str], fields: tuple[str, ...]) -> "Conllu":
        """CoNLL-U Plus names its own columns on its first line."""
        declared = lines[0].partition("# global.columns =")[2].lower().split() if lines else []
        if declared:
            return cls(tuple(declared), "upos", fields)
        rows = [cells(line, "\t" in line) for sentence in sample(lines) for line in sentence]
        if share(_is_2009, rows) > 0.5:
            return cls(_COLUMNS_2009, "pos", fields)
        upos, xpos = ({row[column] for row in rows if len(row) == 10} - {"_"} for column in (3, 4))
        return cls(_COLUMNS, "xpos" if xpos and not upos else "upos", fields)

    @property
    def notice(self) -> str:
        if self.tag == "upos" or "tag" not in self.fields:
            return ""
        why = "column 4 is empty" if self.tag == "xpos" else "this is CoNLL-2009"
        return f"{why}, so tags are from column 5, {self.tag}; --rename deprel=tag, for one, takes another"

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        known = {name: number for number, name in enumerate(self.columns)}
        known |= {name: known[column] for name, column in (("token", "form"), ("tag", self.tag)) if column in known}
        columns = choose(self.fields, known | {"sent_id": -1, "text": -1}, source)
        return records_of(*text_lines(data), source, partial(self._sentence, columns))

    def _sentence(self, columns: dict[str, int], lines: list[str]) -> Any:
        rows: list[list[str]] = []
        notes = {}
        width, numbered = len(self.columns), self.columns[0] == "id"
        for below, line in enumerate(lines):
            line = line.strip(BLANK)
            if line[0] == "#" and (numbered or line.count("\t") != width - 1):
                if match := METADATA.match(line):
                    notes[match[1]] = match[2]
                continue
            row = line.split("\t") if "\t" in line else cells(line, tabs=False)
            if len(row) < width or (len(row) > width and self.columns != _COLUMNS_2009):
                return BadRecord(f"expected {width} columns with tabs between, found {len(row)}: {line[:60]!r}", below)
            if not numbered or row[0] == str(len(rows) + 1):
                rows.append(row)
            elif not _EXTRA_ID.fullmatch(row[0]):
                return BadRecord(f"expected word {len(rows) + 1}, found {row[0][:20]!r}: is a line missing?", below)
        record: dict[str, Any] = {
            name: notes.get(name) if column < 0 else [row[column] for row in rows] for name, column in columns.items()
        }
        for name in record.keys() & {"id", "head"}:  # an unparsed sentence has _ for its heads
            whole = all(cell.isdecimal() and len(cell) < 19 for cell in record[name])
            record[name] = list(map(int, record[name])) if whole else None
        return record if rows else None


def is_conllu(lines: list[str]) -> bool:
    if lines[0].startswith("# global.columns ="):
        return True
    sentences = sample(lines)
    rows = [cells(line, "\t" in line) for sentence in sentences for line in sentence]
    fitting = sum(
        _is_2009(row) or (len(row) == 10 and bool(_WORD_ID.fullmatch(row[0]) and re.fullmatch(r"\d+|_", row[6])))
        for row in rows
    )
    return 2 * fitting >= len(rows) > 0 and re.match(r"\s*1[-\s]|0\.", sentences[0][0]) is not None


def _is_2009(row: list[str]) -> bool:
    return len(row) >= 14 and row[0].isdecimal() and row[12] in ("Y", "_") and (row[8].isdecimal() or row[8] == "_")
