"""CoNLL-U, and the related formats whose columns are fixed too: CoNLL-U Plus, CoNLL-X and CoNLL-2009."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardio.format.tags import fraction, is_in_capitals, is_placeholder
from shardio.sources.content import Content, decode_lines
from shardio.sources.formats.base import Fit, InputFormat, ReadContext
from shardio.sources.formats.sentences import (
    BLANK,
    METADATA,
    SENTENCE_END,
    describe_columns,
    find_columns,
    parse_sentences,
    sample_rows,
    split_cells,
    wanted_fields,
)
from shardio.sources.parts import BadRecord, Layout, Occurrence, Parser, Place, Records, group_into_runs

_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# A row of CoNLL-2009 has these columns, and one more for each predicate of its sentence.
_COLUMNS_2009 = (
    *("id", "form", "lemma", "plemma", "pos", "ppos", "feat", "pfeat"),
    *("head", "phead", "deprel", "pdeprel", "fillpred", "pred"),
)
_TARGET_COLUMNS = ("UPOS", "XPOS", "POS", "HEAD", "DEPREL")
_COLUMNS_COMMENT = "# global.columns ="  # CoNLL-U Plus names its columns on its first line.
_ANY_ID = re.compile(r"\d+(?:[-.]\d+)?")
_RANGE_OR_EMPTY_NODE = re.compile(r"[0-9]+[-.][0-9]+")


def _fits(content: Content) -> Fit:
    if content.sample_lines[0].startswith(_COLUMNS_COMMENT):
        return Fit.CERTAIN
    lines = sample_rows(content.sample_lines)
    if not lines or not re.match(r"\s*1[-\s]|0\.", lines[0]):  # The first word is number 1, or an empty node.
        return Fit.NO
    rows = [split_cells(line, "\t" in line) for line in lines]
    return Fit.certain_if(fraction(lambda row: _is_conllu_row(row) or _is_2009_row(row), rows) >= 0.5)


def _parser(content: Content, context: ReadContext) -> Parser:
    fields = wanted_fields(context.options)
    declared = content.sample_lines[0].partition(_COLUMNS_COMMENT)[2].lower().split()
    if not context.options.fields:  # A column that is named as labels is wanted too.
        known = declared or (*_COLUMNS, *_COLUMNS_2009)
        renamed = context.options.rename.values()
        labels = [name for name in context.options.labels if name in known and name not in renamed]
        fields = tuple(dict.fromkeys([*fields, *labels]))
    if declared:
        return ConlluParser(tuple(declared), "upos", fields)
    rows = [split_cells(line, "\t" in line) for line in sample_rows(content.sample_lines)]
    if fraction(_is_2009_row, rows) > 0.5:
        return ConlluParser(_COLUMNS_2009, "pos", fields, has_extra_columns=True)
    has_upos = any(row[3] != "_" for row in rows if len(row) >= len(_COLUMNS))
    has_xpos = any(row[4] != "_" for row in rows if len(row) >= len(_COLUMNS))
    has_extra_columns = fraction(lambda row: len(row) > len(_COLUMNS), rows) > 0.1
    return ConlluParser(_COLUMNS, "xpos" if has_xpos and not has_upos else "upos", fields, has_extra_columns)


def target_fields(layout: Layout) -> dict[str, str]:
    """The fields of a treebank that models are usually trained to predict, and the columns that they come from."""
    is_treebank = layout.format in ("CoNLL-U", "CoNLL-2009")
    return {name: column for name, column in layout.fields if is_treebank and column in _TARGET_COLUMNS}


def _is_conllu_row(row: list[str]) -> bool:
    if len(row) < len(_COLUMNS) or not (_ANY_ID.fullmatch(row[0]) and _is_head(row[6])):
        return False
    return len(row) == len(_COLUMNS) or bool(is_in_capitals(row[3]) or is_placeholder(row[3]))


def _is_2009_row(row: list[str]) -> bool:
    if len(row) < len(_COLUMNS_2009) or row[6].isdecimal():  # That is where CoNLL-U has its heads.
        return False
    return row[0].isdecimal() and _is_head(row[8]) and row[12] in ("Y", "_")


def _is_head(cell: str) -> bool:
    return cell.isdecimal() or cell == "_"


@dataclass(frozen=True)
class ConlluParser(Parser):
    """Gives the wanted `fields` of each sentence, without ranges of words and empty nodes.

    If it `has_extra_columns`, as for the roles of each predicate, any number of them may follow the named `columns`.
    """

    columns: tuple[str, ...]
    tag_column: str
    fields: tuple[str, ...]
    has_extra_columns: bool = False

    def layout(self) -> Layout:
        names = [name.upper() for name in self.columns]
        if self.has_extra_columns:
            names.append(f"all columns after the first {len(self.columns)}")
        format = "CoNLL-2009" if self.columns == _COLUMNS_2009 else "CoNLL-U"
        return describe_columns(format, names, self._field_columns(""), self._notice())

    def record_end(self) -> re.Pattern[bytes]:
        return SENTENCE_END

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        lines, faults = decode_lines(data)
        omitted: Counter[str] = Counter()
        parse_sentence = partial(self._parse_sentence, self._field_columns(source), omitted)
        yield from parse_sentences(lines, faults, source, parse_sentence)
        omissions = (Occurrence(what, count, is_doubtful=False) for what, count in omitted.items())
        yield from group_into_runs((omission, 0, Place(source)) for omission in omissions)

    def _notice(self) -> str:
        if self.tag_column == "upos" or "tag" not in self.fields:
            return ""
        why = "column 4 is empty" if self.tag_column == "xpos" else "this is CoNLL-2009"
        return f"{why}, so tags are from column 5, {self.tag_column}; --rename deprel=tag, for one, takes another"

    def _field_columns(self, source: str) -> dict[str, int | None]:
        known: dict[str, int | None] = {name: number for number, name in enumerate(self.columns)}
        for alias, column in (("token", "form"), ("tag", self.tag_column)):
            if column in known:
                known[alias] = known[column]
        known |= {"sent_id": None, "text": None}  # These come from the sentence's comments.
        return find_columns(self.fields, known, source)

    def _parse_sentence(self, columns: dict[str, int | None], omitted: Counter[str], lines: list[str]) -> Any:
        rows: list[list[str]] = []
        comments = {}
        width, is_numbered = len(self.columns), self.columns[0] == "id"
        for below, line in enumerate(lines):
            line = line.strip(BLANK)
            if line[0] == "#" and (is_numbered or line.count("\t") != width - 1):
                if match := METADATA.match(line):
                    comments[match[1]] = match[2]
                continue
            row = line.split("\t") if "\t" in line else split_cells(line, tabs=False)
            if len(row) < width or (len(row) > width and not self.has_extra_columns):
                return BadRecord(f"expected {width} columns with tabs between, found {len(row)}: {line[:60]!r}", below)
            if not is_numbered or row[0] == str(len(rows) + 1):
                rows.append(row)
            elif _RANGE_OR_EMPTY_NODE.fullmatch(row[0]):
                omitted["ranges of words, such as 1-2" if "-" in row[0] else "empty nodes, such as 2.1"] += 1
            else:
                return BadRecord(f"expected word {len(rows) + 1}, found {row[0][:20]!r}: is a line missing?", below)
        record: dict[str, Any] = {
            name: comments.get(name) if column is None else [row[column] for row in rows]
            for name, column in columns.items()
        }
        for name in record.keys() & {"id", "head"}:  # A sentence that has no parse has "_" for its heads.
            are_ints = all(cell.isdecimal() and len(cell) < 19 for cell in record[name])
            record[name] = list(map(int, record[name])) if are_ints else None
        return record if rows else None


CONLLU = InputFormat(
    name="conllu",
    family="conll",
    suffixes=(".conllu", ".conllup", ".conllx", ".cupt"),
    fits=_fits,
    parser=_parser,
)
