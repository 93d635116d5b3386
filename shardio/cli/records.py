"""Lays out a record for the terminal, with its tags under its tokens."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from rich.cells import cell_len, set_cell_size

from shardio.cli.text import printable

_WORD_WIDTH = 24


def record_lines(record: Mapping[str, Any], length: int, width: int) -> Iterator[str]:
    """Yields a line of at most `width` cells for each field. The lists that have this `length` are lined up."""
    aligned = {
        name: [format_word(item) for item in value[:width]]
        for name, value in record.items()
        if length and isinstance(value, list) and len(value) == length
    }
    widths = [max(cell_len(word) for word in words) for words in zip(*aligned.values(), strict=True)]
    name_width = max((cell_len(format_word(name)) for name in record), default=0)
    for name, value in record.items():
        if name in aligned:
            text = " ".join(set_cell_size(word, size) for word, size in zip(aligned[name], widths, strict=True))
        else:
            text = json.dumps(value, ensure_ascii=False)
        line = f"{set_cell_size(format_word(name), name_width)}  {text}"
        yield _shorten(line.rstrip(), width)


def format_word(value: Any) -> str:
    """Returns a word as it is. Other values come as JSON, and so do strings that are empty or hold a space."""
    is_word = isinstance(value, str) and value != "" and " " not in value
    return _shorten(value if is_word else json.dumps(value, ensure_ascii=False), _WORD_WIDTH)


def _shorten(text: str, width: int) -> str:
    """Returns printable text that is at most `width` terminal cells wide."""
    most_characters = 4 * width  # Combining accents take no cells, so the characters need a limit of their own.
    shown = printable(text[:most_characters])
    if cell_len(shown) <= width and len(text) <= most_characters:
        return shown
    return set_cell_size(shown, width - 3) + "..."
