"""Formats names and numbers in the same way for every command."""

import sys


def printable(text: str) -> str:
    """Escapes control codes, and what the terminal's encoding lacks. Names from the data may hold either."""
    encoding = sys.stdout.encoding or "utf-8"
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def counted(number: int, noun: str) -> str:
    """Returns a number with its noun, as in "1 shard" and "2,000 shards"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
