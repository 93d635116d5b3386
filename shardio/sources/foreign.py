"""Formats that shardio knows only so that it can name them when it refuses them."""

import csv
import re
from contextlib import suppress

from shardio.sources.columns import share

EXPORT, _UNPACK = "export it as JSONL or Parquet", "unpack it first"
_BINARY = (
    (rb"PK\x03\x04.*(?:xl/(?:workbook|worksheets|_rels)|opendocument\.spreadsheet)", "a spreadsheet", EXPORT),
    (rb"PK\x03\x04.*(?:word/(?:document|_rels)|opendocument\.text)", "a word processor's document", EXPORT),
    (rb"PK(?:\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb"\xd0\xcf\x11\xe0", "an Excel spreadsheet or a Word document", EXPORT),
    (rb".{257}ustar(?:\0|  \0)", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a", "a 7z or RAR archive", _UNPACK),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _UNPACK),
    (rb"%PDF-\d", "a PDF document", EXPORT),
    (rb"\{\\rtf", "an RTF document", "save it as plain text"),
    (rb"SQLite format 3\0", "an SQLite database", EXPORT),
    (rb"\x93NUMPY", "a NumPy array", EXPORT),
    (rb"\x89HDF", "an HDF5 file", EXPORT),
    (rb"Obj\x01", "an Avro file", EXPORT),
    (rb"\x80[\x02-\x05][\x95\]}(c]", "a Python pickle", EXPORT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image", "leave it out"),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the data with `git lfs pull`"),
)
_OTHER_TEXT = {
    ".csv": "a CSV table",
    **dict.fromkeys((".xml", ".html", ".htm"), "XML or HTML"),
    **dict.fromkeys((".yaml", ".yml", ".toml", ".ini", ".cfg"), "a settings file"),
    **dict.fromkeys((".py", ".sh"), "a script"),
    ".md": "Markdown",
}
_MARKUP = re.compile(  # in text, <s> and <unk> are words
    rb"(?is)<(?:\?xml|!doctype|html)"
    rb"|(?!<(?:s|unk)>\s+<s>\s)<[\w:]+[^<>]*>\s*<([\w:]+)(?:\s+[\w:]+=|\s*/>|>.*</\1>)"
)
_PROSE_COMMA = re.compile(r",(?:$|[\u2019\u201d])|[ $]\d{1,3}(?:,\d{3})+\b")  # as in "Dear Ed," and "about 1,200"
_UNSPACED_COMMA = re.compile("[\u0e00-\u0eff\u3000-\u9fff][,;][\u0e00-\u0eff\u3000-\u9fff]")  # Thai, Chinese, Japanese


def binary(head: bytes, suffix: str) -> tuple[str, str] | None:
    """What a file is, and what to do about it."""
    for magic, what, advice in _BINARY:
        if re.match(magic, head, re.DOTALL):
            is_sheet = suffix in (".xlsx", ".xlsm", ".xls", ".ods")
            return (f"a spreadsheet ({suffix})", EXPORT) if is_sheet else (what, advice)
    return None


def text(start: bytes, lines: list[str], suffix: str) -> str | None:
    """What a file is, if it is text but not prose."""
    if suffix in _OTHER_TEXT:
        return _OTHER_TEXT[suffix]
    if _MARKUP.match(start[:4096]):
        return "XML or HTML"
    lines = [line.strip() for line in lines if line.strip()][:200]
    if 2 * sum("\t" in line for line in lines) > len(lines):
        return "a table with tabs (TSV)"
    for mark in ",;":
        with suppress(csv.Error):
            rows = list(csv.reader(lines, delimiter=mark))
            # Prose has a space after its commas, and not the same number on every line.
            tight = len(rows) > 1 and len(rows[0]) > 1 and not any(cell[:1] == " " for cell in rows[0])
            even = tight and sum(len(row) == len(rows[0]) for row in rows) >= 0.9 * len(rows)
            if even and mark in _PROSE_COMMA.sub("", lines[0]) and not _is_unspaced_prose(lines, mark):
                return "a CSV table"
    return None


def _is_unspaced_prose(lines: list[str], mark: str) -> bool:
    """Some scripts put no space after a comma. A table in them has a column that repeats, or many columns."""
    rows = [line.split(mark) for line in set(lines)]
    repeats = any(2 * len({row[column] for row in rows}) <= len(rows) > 3 for column in (0, -1))
    return share(_UNSPACED_COMMA.search, lines) > 0.5 and lines[0].count(mark) < 3 and not repeats
