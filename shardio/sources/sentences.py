"""What CoNLL and CoNLL-U share: one token to a line, comments, and a blank line after each sentence."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardio.errors import InputError, listing
from shardio.sources.columns import is_span, is_tag
from shardio.sources.parts import BadRecord, Place, Records, group_into_runs

BLANK = " \t\r\f\v"  # other whitespace, such as a no-break space, can be a token
SENTENCE_END = re.compile(rb"\n[ \t\r]{0,64}\n")
_SPACES = re.compile(r"[ \t]+")
_DOCUMENT = re.compile(r"-DOCSTART-(?:[ \t]|$)|###(?:[A-Z]+:)?[0-9]+\s*$")
COMMENT = re.compile(r"#(?:[ \t]|begin |end |[\w.]+ = |#+ |#*$)")
METADATA = re.compile(r"# ?([\w.:-]+(?: \w+)?) =(?: (.*)|$)")


def blocks(lines: Sequence[str]) -> Iterator[range]:
    """The indices of each sentence's lines, comments included."""
    start = 0
    for index, line in enumerate([*lines, ""]):
        if not line.strip(BLANK) or (line[0] in "-#" and _DOCUMENT.match(line)):
            if start < index:
                yield range(start, index)
            start = index + 1


def cells(line: str, tabs: bool) -> list[str]:
    if not tabs:
        found = line.strip(BLANK).split(" ")
        return _SPACES.split(line.strip(BLANK)) if "" in found or "\t" in line else found
    found = line.rstrip(BLANK).split("\t")
    return [cell.strip(" ") or cell for cell in found] if " " in line else found


def sample(lines: Sequence[str]) -> list[list[str]]:
    """Sentences to judge a file by, without the lines that may be comments."""
    found = ([lines[index] for index in block if not _may_be_comment(lines[index])] for block in blocks(lines))
    return list(filter(None, found))


def _may_be_comment(line: str) -> bool:
    if line[0] != "#":
        return False
    words = cells(line, tabs=False)
    if COMMENT.match(line):
        return not (len(words) == 2 and is_span(words[1]))
    return "\t" not in line and not is_tag(words[-1])


def records_of(
    lines: list[str], faults: dict[int, BadRecord], source: str, parse: Callable[[list[str]], Any]
) -> Iterator[Records]:
    def entries() -> Iterator[tuple[Any, int, Place]]:
        for block in blocks(lines):
            inside = lines[block.start : block.stop]
            odd = next((index for index in block if index in faults), None) if faults else None
            record = parse(inside) if odd is None else faults[odd]._replace(below=odd - block.start)
            if record is not None:
                below = record.below if isinstance(record, BadRecord) else 0
                yield record, sum(map(len, inside)), Place(source, block.start + below + 1)

    return group_into_runs(entries(), len(lines))


def choose(fields: Sequence[str], known: dict[str, int], source: str) -> dict[str, int]:
    if unknown := [name for name in fields if name not in known]:
        raise InputError(f"{source} has no field {listing(unknown)}; its fields are {listing(known, 40)}")
    return {name: known[name] for name in fields}
