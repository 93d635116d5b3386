"""What the formats of tagged sentences share: rows of cells, comments, blank lines, and the choice of fields."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from shardio.errors import InputError, listing
from shardio.format.tags import is_span_tag, is_tag
from shardio.sources.options import SourceOptions
from shardio.sources.parts import BadRecord, Layout, Place, Records, group_into_runs

T = TypeVar("T")

BLANK = " \t\r\f\v"  # Other whitespace, such as a no-break space, can be a token.
SENTENCE_END = re.compile(rb"\n[ \t\r]{0,64}\n")
NO_BREAKS = "nothing marks where sentences end, so many are read as one example; put a blank line after each"
COMMENT = re.compile(r"#(?:[ \t]|begin |end |[\w.]+ = |#+ |#*$)")  # It does not match a hashtag.
METADATA = re.compile(r"# ?([\w.:-]+(?: \w+)?) =(?: (.*)|$)")  # As in "# sent_id = 7".
_DOCUMENT_START = re.compile(r"<[A-Z]+> *\t *\t\s*$|-DOCSTART-(?:[ \t,;|]|$)|###(?:[A-Z]+:)?[0-9]+\s*$")
_SPACES = re.compile(r"[ \t]+")


def wanted_fields(options: SourceOptions) -> tuple[str, ...]:
    """The fields to parse: those of --fields, or else `token`, `tag` and whatever --rename names."""
    defaults = [name for name in ("token", "tag") if name not in options.rename.values()]
    return options.fields or tuple(dict.fromkeys([*defaults, *options.rename]))


def find_columns(fields: Sequence[str], known: dict[str, T], source: str) -> dict[str, T]:
    """Look up the column of each field, and refuse a field that the file does not have."""
    unknown = [name for name in fields if name not in known]
    if unknown:
        raise InputError(f"{source} has no field {listing(unknown)}; its fields are {listing(known, 40)}")
    return {name: known[name] for name in fields}


def find_tagged_columns(
    fields: Sequence[str], token: int, tag: int | None, named: dict[str, int], source: str
) -> dict[str, int]:
    """Look up `token`, `tag` and the other `named` columns. If there are no tags, that field is left out."""
    known = {"token": token} if tag is None else {"token": token, "tag": tag}
    known |= {name: column for name, column in named.items() if name not in known}
    return find_columns([name for name in fields if name != "tag" or tag is not None], known, source)


def describe_columns(format: str, names: Sequence[str], columns: Mapping[str, int | None], notice: str = "") -> Layout:
    """The layout of an input whose columns have these `names`, and whose fields come from these `columns`."""
    fields = tuple((field, "the comments" if column is None else names[column]) for field, column in columns.items())
    left_out = tuple(name for column, name in enumerate(names) if column not in columns.values())
    return Layout(format, fields, left_out, notice)


def split_cells(line: str, tabs: bool) -> list[str]:
    """Split a row at its tabs, or else at any run of spaces and tabs."""
    if tabs:
        cells = line.rstrip(BLANK).split("\t")
        return [cell.strip(" ") or cell for cell in cells] if " " in line else cells
    cells = line.strip(BLANK).split(" ")  # This is right for most rows, and faster than the regular expression.
    return _SPACES.split(line.strip(BLANK)) if "" in cells or "\t" in line else cells


def split_joined(text: str, separator: str, width: int) -> list[str]:
    """Split "word/TAG" or the like into `width` cells, or give it whole if it has too few.

    The first cell takes any separators that are too many, and a later one may be the separator itself, as in ",,,,O".
    """
    cells = text.split(separator)
    if len(cells) == width and all(cells):
        return cells
    match = _joined_cells(separator, width).fullmatch(text)
    return list(match.groups()) if match else [text]


@cache
def _joined_cells(separator: str, width: int) -> re.Pattern[str]:
    mark = re.escape(separator[0])
    return re.compile("(.+?)" + f"{re.escape(separator)}([^{mark}]+|{mark})" * (width - 1))


def is_boundary(line: str) -> bool:
    """Whether a line is blank, or is a marker such as -DOCSTART-, or <HEADLINE> with empty tags."""
    return not line.strip(BLANK) or (line[0] in "-#<" and _DOCUMENT_START.match(line) is not None)


def find_sentences(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """The index of each sentence's first line, and its lines, comments included."""
    start = 0
    for index, line in enumerate([*lines, ""]):
        if is_boundary(line):
            if start < index:
                yield start, lines[start:index]
            start = index + 1


def sample_sentences(lines: list[str]) -> list[list[str]]:
    """The sentences to judge a file by, without the lines that may be comments."""
    sentences = ([line for line in sentence if not _may_be_comment(line)] for _, sentence in find_sentences(lines))
    return [sentence for sentence in sentences if sentence]


def sample_rows(lines: list[str]) -> list[str]:
    """The lines of all the `sample_sentences`."""
    return [line for sentence in sample_sentences(lines) for line in sentence]


def _may_be_comment(line: str) -> bool:
    if line[0] != "#":
        return False
    words = split_cells(line, tabs=False)
    if COMMENT.match(line):
        return not (len(words) == 2 and is_span_tag(words[1]))
    return "\t" not in line and not is_tag(words[-1])


def parse_sentences(
    lines: list[str], faults: dict[int, BadRecord], source: str, parse: Callable[[list[str]], Any]
) -> Iterator[Records]:
    """Parse what `decode_lines` gave. `parse` turns a sentence's lines into a record, a `BadRecord` or None."""

    def entries() -> Iterator[tuple[Any, int, Place]]:
        for start, sentence in find_sentences(lines):
            faulty = faults and [index for index in range(start, start + len(sentence)) if index in faults]
            record = faults[faulty[0]]._replace(below=faulty[0] - start) if faulty else parse(sentence)
            if record is not None:
                below = record.below if isinstance(record, BadRecord) else 0
                yield record, sum(map(len, sentence)), Place(source, start + below + 1)

    return group_into_runs(entries(), len(lines))
