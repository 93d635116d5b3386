"""Names and numbers as every command prints them."""

import sys


def printable(text: str) -> str:
    """Names come from the data, and must not reach a terminal as control codes, or outside its encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
