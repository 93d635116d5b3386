"""Lays out a record for the terminal, with its tags under its tokens."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from shardio.cli.text import printable

_WORD_WIDTH = 24
_OVERLONG_RUN = re.compile(r"(?<!\S)(\S{400})\S+")  # Wrapped text is cut only where it lacks a space for so long.


def record_lines(record: Mapping[str, Any], length: int, width: int) -> Iterator[str]:
    """Yields a line of at most `width` cells for each field. The lists that have this `length` are lined up."""
    aligned = {name: [format_word(item) for item in record[name][:width]] for name in _lists_of(length, record)}
    widths = [max(cell_len(word) for word in words) for words in zip(*aligned.values(), strict=True)]
    name_width = max((cell_len(format_word(name)) for name in record), default=0)
    for name, value in record.items():
        if name in aligned:
            text = " ".join(set_cell_size(word, size) for word, size in zip(aligned[name], widths, strict=True))
        else:
            text = json.dumps(value, ensure_ascii=False)
        line = f"{set_cell_size(format_word(name), name_width)}  {text}"
        yield _shorten(line.rstrip(), width)


def wrapped_record_lines(record: Mapping[str, Any], length: int, console: Console) -> Iterator[str]:
    """Like `record_lines`, but what does not fit the console goes on below. Only a word wider than a line is cut."""
    name_width = max((cell_len(format_word(name)) for name in record), default=0)
    width = max(console.width - name_width - 2, _WORD_WIDTH)
    aligned = {name: [format_word(item, width) for item in record[name]] for name in _lists_of(length, record)}
    widths = [max(map(cell_len, words)) for words in zip(*aligned.values(), strict=True)]

    def labelled(name: str, text: str) -> str:
        return f"{set_cell_size(name, name_width)}  {text}".rstrip()

    for run in _runs_that_fit(widths, width):
        if run.start and len(aligned) > 1:
            yield ""
        for name, words in aligned.items():
            yield labelled(format_word(name), " ".join(map(set_cell_size, words[run], widths[run])))
    for name, value in record.items():
        if name not in aligned:
            text = _OVERLONG_RUN.sub(r"\1...", printable(json.dumps(value, ensure_ascii=False)))
            for number, line in enumerate(Text(text).wrap(console, width)):
                yield labelled("" if number else format_word(name), line.plain)


def _lists_of(length: int, record: Mapping[str, Any]) -> list[str]:
    """Returns the fields that are lists of this length, unless it is 0."""
    return [name for name, value in record.items() if length and isinstance(value, list) and len(value) == length]


def _runs_that_fit(widths: list[int], width: int) -> Iterator[slice]:
    """Divides words of these widths into lines of at most `width` cells, with a space between two words."""
    start = used = 0
    for index, size in enumerate(widths):
        if used + size > width:
            yield slice(start, index)
            start, used = index, 0
        used += size + 1
    yield slice(start, None)


def format_word(value: Any, width: int = _WORD_WIDTH) -> str:
    """Returns a word as it is. Other values come as JSON, and so do strings that are empty or hold a space."""
    is_word = isinstance(value, str) and value != "" and " " not in value
    return _shorten(value if is_word else json.dumps(value, ensure_ascii=False), width)


def _shorten(text: str, width: int) -> str:
    """Returns printable text that is at most `width` terminal cells wide."""
    most_characters = 4 * width  # Combining accents take no cells, so the characters need a limit of their own.
    shown = printable(text[:most_characters])
    if cell_len(shown) <= width and len(text) <= most_characters:
        return shown
    return set_cell_size(shown, width - 3) + "..."
