"""CoNLL-2012, the format of OntoNotes. A sentence has eleven fixed columns, one for each predicate, and a last one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardio.format.tags import fraction, is_placeholder
from shardio.sources.content import Content, decode_lines
from shardio.sources.formats.base import Fit, InputFormat, ReadContext
from shardio.sources.formats.sentences import (
    SENTENCE_END,
    describe_columns,
    find_tagged_columns,
    parse_sentences,
    sample_rows,
    split_cells,
    wanted_fields,
)
from shardio.sources.parts import BadRecord, Layout, Parser, Records

_COLUMNS = ("document", "part", "id", "word", "pos", "parse", "lemma", "frameset", "sense", "speaker", "ner", "coref")
_ID, _WORD, _POS, _NER = map(_COLUMNS.index, ("id", "word", "pos", "ner"))
_NOTICES = {
    _POS: "tags are the parts of speech; --rename ner=tag takes the named entities",
    _NER: "there are no parts of speech, so tags are the named entities",
    None: "there are neither parts of speech nor named entities, so there are tokens and no tags",
}
_ENTITY_BRACKETS = re.compile(r"(?:\(([^()*]+))?\*?(\))?|[-_]")  # As in "(ORG*", "*", "*)" and "(GPE)".


def _fits(content: Content) -> Fit:
    has_document_mark = content.stripped_sample.startswith(b"#begin document")

    def is_row(cells: list[str]) -> bool:
        is_numbered = len(cells) >= len(_COLUMNS) and cells[1].isdecimal() and cells[_ID].isdecimal()
        return is_numbered and (has_document_mark or "*" in cells[_NER])

    return Fit.certain_if(fraction(is_row, _sample_cells(content.sample_lines[:20])) >= 0.5)


def _parser(content: Content, context: ReadContext) -> Parser:
    rows = [cells for cells in _sample_cells(content.sample_lines) if len(cells) >= len(_COLUMNS)]
    filled = (column for column in (_POS, _NER) if not all(is_placeholder(cells[column]) for cells in rows))
    return Conll2012Parser(next(filled, None), wanted_fields(context.options))


def _sample_cells(lines: list[str]) -> list[list[str]]:
    return [split_cells(line, tabs=False) for line in sample_rows(lines)]


@dataclass(frozen=True)
class Conll2012Parser(Parser):
    """Gives the wanted `fields` of each sentence. The brackets of named entities become BIO tags."""

    tag_column: int | None
    fields: tuple[str, ...]

    def layout(self) -> Layout:
        notice = _NOTICES[self.tag_column] if "tag" in self.fields else ""
        return describe_columns("CoNLL-2012", [*_COLUMNS, "the roles of predicates"], self._field_columns(""), notice)

    def record_end(self) -> re.Pattern[bytes]:
        return SENTENCE_END

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        lines, faults = decode_lines(data)
        return parse_sentences(lines, faults, source, partial(_parse_sentence, self._field_columns(source)))

    def _field_columns(self, source: str) -> dict[str, int]:
        named = {name: column for column, name in enumerate(_COLUMNS)}
        return find_tagged_columns(self.fields, _WORD, self.tag_column, named, source)


def _parse_sentence(columns: dict[str, int], lines: list[str]) -> Any:
    rows: list[list[str]] = []
    open_entity = None
    for below, line in enumerate(lines):
        if line[0] == "#":
            continue
        cells = split_cells(line, tabs=False)
        if len(cells) < len(_COLUMNS):
            return BadRecord(f"expected {len(_COLUMNS)} columns or more, found {len(cells)}: {line[:60]!r}", below)
        if not cells[_ID].isdecimal() or (rows and cells[_ID] == "0"):
            return BadRecord(f"the number of word {cells[_ID][:20]!r} does not follow: is a blank line missing?", below)
        if _NER in columns.values():
            match = _ENTITY_BRACKETS.fullmatch(cells[_NER])
            if not match or (match[1] and open_entity) or (match[2] and not (match[1] or open_entity)):
                return BadRecord(f"the brackets of the named entities do not match at {cells[_NER][:40]!r}", below)
            cells[_NER] = f"B-{match[1]}" if match[1] else f"I-{open_entity}" if open_entity else "O"
            open_entity = None if match[2] else match[1] or open_entity
        rows.append([*cells[: _NER + 1], cells[-1]])
    if open_entity:
        return BadRecord(f"the named entity {open_entity!r} is never closed")
    return {name: [row[column] for row in rows] for name, column in columns.items()} if rows else None


CONLL_2012 = InputFormat(
    name="conll2012",
    family="conll",
    suffixes=(".gold_conll", ".v4_gold_conll", ".v4_auto_conll"),
    fits=_fits,
    parser=_parser,
)
