"""What CoNLL and CoNLL-U share: one token to a line, comments, and a blank line after each sentence."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from shardio.errors import InputError, listing
from shardio.sources.options import SourceOptions
from shardio.sources.parts import BadRecord, Place, Records, group_into_runs

T = TypeVar("T")

BLANK = " \t\r\f\v"  # Other whitespace, such as a no-break space, can be a token.
SENTENCE_END = re.compile(rb"\n[ \t\r]{0,64}\n")
COMMENT = re.compile(r"#(?:[ \t]|begin |end |[\w.]+ = |#+ |#*$)")  # It does not match a hashtag.
METADATA = re.compile(r"# ?([\w.:-]+(?: \w+)?) =(?: (.*)|$)")  # As in "# sent_id = 7".
_DOCUMENT_START = re.compile(r"-DOCSTART-(?:[ \t]|$)|###(?:[A-Z]+:)?[0-9]+\s*$")
_SPACES = re.compile(r"[ \t]+")

# These tell what a cell is, without seeing the rest of its file.
is_span_tag = re.compile(r"O|[BIESLUM][-_]\S+|[BI]").fullmatch
is_entity_tag = re.compile(r"[BI][-_][^\W\d]\S*|[SU]-[A-Z]{2}\S*").fullmatch  # B-LOC is, but not I, E-mail or B-52.
is_in_capitals = re.compile(r"[A-Z][A-Z\d$+|_-]*").fullmatch
is_placeholder = re.compile(r"[_-]?").fullmatch
is_pos_tag = re.compile(  # These are the Penn and Universal parts of speech that are not also common words.
    r"CC|CD|DT|EX|FW|JJ[RS]?|LS|MD|NNP?S?|PDT|PRP\$?|RB[RS]?|RP|UH|VB[DGNPZ]?|WDT|WP\$?|WRB"
    r"|ADJ|ADP|ADV|AUX|[CS]CONJ|DET|INTJ|NOUN|NUM|PRON|PROPN|PUNCT|SYM|VERB"
).fullmatch


def is_tag(cell: str) -> bool:
    """Whether a cell is a well-known tag, or a placeholder for one. The words "B" and "I" are not."""
    return bool(is_pos_tag(cell) or is_placeholder(cell) or (is_span_tag(cell) and cell not in ("B", "I")))


def fraction(test: Callable[[T], object], items: Sequence[T]) -> float:
    """The fraction of the items that pass a test, or 0 if there are none."""
    return sum(map(bool, map(test, items))) / max(len(items), 1)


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


def split_cells(line: str, tabs: bool) -> list[str]:
    """Split a row at its tabs, or else at any run of spaces and tabs."""
    if tabs:
        cells = line.rstrip(BLANK).split("\t")
        return [cell.strip(" ") or cell for cell in cells] if " " in line else cells
    cells = line.strip(BLANK).split(" ")  # This is right for most rows, and faster than the regular expression.
    return _SPACES.split(line.strip(BLANK)) if "" in cells or "\t" in line else cells


def find_sentences(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """The index of each sentence's first line, and its lines, comments included."""
    start = 0
    for index, line in enumerate([*lines, ""]):
        if not line.strip(BLANK) or (line[0] in "-#" and _DOCUMENT_START.match(line)):
            if start < index:
                yield start, lines[start:index]
            start = index + 1


def sample_sentences(lines: list[str]) -> list[list[str]]:
    """The sentences to judge a file by, without the lines that may be comments."""
    sentences = ([line for line in sentence if not _may_be_comment(line)] for _, sentence in find_sentences(lines))
    return [sentence for sentence in sentences if sentence]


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
