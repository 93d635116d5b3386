"""Tell a file's format from its first bytes. Its name settles only what the content leaves open."""

import codecs
import os
import re

from shardio.errors import InputError
from shardio.sources import compression, foreign
from shardio.sources.columns import is_capitals, is_named_span, is_pos, is_span, is_tag, share
from shardio.sources.conll import Conll
from shardio.sources.conllu import is_conllu
from shardio.sources.encoding import text_lines
from shardio.sources.foreign import EXPORT
from shardio.sources.jsonl import parse_value
from shardio.sources.sentences import cells, sample

TABLES = ("parquet", "arrow")
_SUFFIXES = {
    "json": (".json",),
    "jsonl": (".jsonl", ".ndjson", ".jsonlines"),
    "conll": (".conll", ".conll03", ".conll2003", ".iob", ".iob2", ".bio", ".bioes", ".bmes"),
    "conllu": (".conllu", ".conllup", ".conllx", ".cupt"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather"),
}
_HINTS = {suffix: format for format, suffixes in _SUFFIXES.items() for suffix in suffixes}
_JSON = re.compile(
    rb"""(?:\[\s*)*\{\s*(?:["']|\w+:|\}\s*(?:[,\]{]|$))|\[\s*(?:\]\s*$|\[\s*["\d\[-]|(?:"[^"]*"|-?[\d.]+)\s*,)"""
)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


class Foreign(InputError):
    """A file in a format that shardio does not read."""


class Unsure(InputError):
    """A file whose format only --format can settle."""


def suffix(path: str) -> str:
    """In lower case, and without that of a compression."""
    stem, found = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if found in compression.SUFFIXES else found


def hint(path: str) -> str | None:
    return _HINTS.get(suffix(path))


def binary_format(head: bytes, name: str) -> str | None:
    """Parquet or Arrow, or None for what may be text. Refuses the formats that it knows and shardio does not read."""
    if head.startswith((b"PAR1\x15", b"PAR1\x00")):
        return "parquet"
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if known := foreign.binary(head, suffix(name)):
        raise Foreign(f"{name} is {known[0]}, which shardio does not read: {known[1]}")
    return None


def head_lines(head: bytes) -> list[str]:
    lines = text_lines(head)[0]
    return lines[:-1] if len(head) >= compression.HEAD and len(lines) > 1 else lines  # the last may be cut


def text_format(head: bytes, name: str, given: str | None) -> str:
    """The format of a head in UTF-8."""
    start, hinted = head.removeprefix(codecs.BOM_UTF8).lstrip(), hint(name)
    if given in ("jsonl", "conllu", "text"):
        return given
    prose = suffix(name) == ".txt" and b'"' not in start and b"\n" not in start.rstrip()  # it may begin with a bracket
    if given == "json" or (not given and not prose and _JSON.match(start)):
        return "jsonl" if _is_jsonl(start, hinted) else "json"
    if not given and len(_CONTROL.findall(head)) > len(head) // 50:
        raise Foreign(f"{name} holds binary data that shardio does not read; if it is text, give its --encoding")
    lines = head_lines(head)
    if is_conllu(lines):
        return "conllu"
    if share(_is_tagged_sentence, [line for line in lines[:200] if line.strip()]) > 0.5:
        raise (Unsure if suffix(name) == ".txt" else Foreign)(
            f"{name} has a sentence and its tags on each line (ATIS-style TSV), which shardio does not read: {EXPORT}"
        )
    if given:
        return given
    if _is_jsonl(start, None):  # but for its first line
        return "jsonl"
    if start.startswith(b"#begin document"):
        raise Foreign(f"{name} is CoNLL-2012, whose columns vary, and shardio does not read it: {EXPORT}")
    if hinted == "conllu" and Conll.learn(lines, ()).width > 5:  # damaged, so its last column is no tag
        return hinted
    if _is_conll(lines, name):
        return "conll"
    if hinted in TABLES:
        raise InputError(f"{name} is named as {hinted}, but does not begin like it")
    if hinted:
        return hinted
    if what := foreign.text(start, lines, suffix(name)):
        raise (Unsure if suffix(name) == ".txt" else Foreign)(  # a .txt file in a folder is likely to be data
            f"{name} looks like {what}, which shardio does not read: {EXPORT}, or say what it is with --format"
        )
    if not start and len(head) >= compression.HEAD:
        raise Unsure(f"{name} begins with too much blank space to tell its format: give --format")
    return "text"


def _is_jsonl(start: bytes, hinted: str | None) -> bool:
    lines = [line for line in start.split(b"\n", 200)[:200] if line.strip()]
    if start.startswith(b"[") and (len(lines) < 2 or hinted != "jsonl"):
        return False
    if len(lines) == 1 and len(start) > compression.HEAD // 2:  # only a piece of the first line is here
        return hinted == "jsonl"
    if lines and is_object(lines[0]):
        return True
    whole = sum(map(is_object, lines))
    return whole > 0 and 2 * whole >= len(lines)


def is_object(line: bytes) -> bool:
    return line.lstrip().startswith(b"{") and isinstance(parse_value(line), dict)


def _is_tagged_sentence(line: str) -> bool:
    words, _, tags = (part.split() for part in line.partition("\t"))
    return line.count("\t") == 1 and len(words) > 1 and len(tags) > 1 and share(is_span, tags) >= 0.5


def _is_conll(lines: list[str], name: str) -> bool:
    """Rows of one width, with a column whose cells look like tags or repeat like them."""
    dialect = Conll.learn(lines, ())
    if any(line.startswith("-DOCSTART-") for line in lines):
        return True
    if dialect.width < 2:
        return False
    sentences = sample([line for line in lines if line != dialect.header])
    every = [cells(line, dialect.tabs) for sentence in sentences for line in sentence]
    rows = [row for row in every if len(row) == dialect.width]
    token, tag = dialect.roles.token, -1 if dialect.roles.tag is None else dialect.roles.tag
    tokens, tags = [row[token] for row in rows], [row[tag] for row in rows]
    if len(sentences) == 1 and dialect.header:  # a table, with its sentences marked in some other way
        return False
    phrases = sum(" " in row[token].strip() or " " in row[tag] for row in rows)
    quoted = all(len(tag) > 2 and tag[0] == tag[-1] == '"' for tag in tags)  # as a spreadsheet saves them
    if quoted or 2 * phrases > len(rows) > 2:
        return False
    spans = 2 * sum(map(bool, map(is_span, tags))) >= len(every)
    if hint(name) in ("json", "jsonl"):  # more likely broken than misnamed
        return spans and len(rows) > 1
    if not dialect.tabs:
        if len(every) == 1:
            return _is_lone_row(rows[0][token:])
        # Lines of prose may begin with O, or end with I.
        spans &= any(map(is_named_span, tags)) or (tag != 0 and ("O" in tags or len(set(tags)) > 1))
    if spans:
        return True
    if len(rows) < (0.9 if len(every) > 20 else 0.66) * len(every):
        return False
    if share(is_pos, tags) >= 0.4:
        return True
    words = {cell for row in rows for cell in row[token:tag]}
    if not dialect.tabs and share(words.__contains__, tags) > 0.8:  # words like the others, as in A C G T
        return False
    # Capitals mark tags only where they set all the other columns apart from the words.
    others = [cell for row in rows for cell in row[token + 1 :]]
    apart = share(str.isupper, tokens) <= 0.5 and share(lambda cell: is_capitals(cell) or is_tag(cell), others) > 0.5
    if share(is_capitals, tags) > 0.5 and (apart or dialect.tabs):
        return True
    if len(sentences) == 1 or len(rows) < 1.5 * len(sentences):
        return False
    if dialect.tabs or (len(rows) >= 50 and 1 < len(set(tags)) <= len(rows) // 5 and dialect.width <= 4):
        return True
    if len(rows) >= 0.9 * len(every) and not hint(name):
        raise Unsure(f"{name} could be CoNLL or plain text: give --format conll or --format text")
    return False


def _is_lone_row(row: list[str]) -> bool:
    """One line with spaces is a sentence, unless all after its first word is tags, or it ends in one like B-LOC."""
    if re.fullmatch(r"B-[A-Z]{3,}", row[-1]) and len(row) <= 4:
        return True
    last = row[-1] == "O" or is_pos(row[-1]) or is_named_span(row[-1])
    return len(row) > 1 and bool(last) and all(map(is_tag, row[1:]))
