"""Every error and warning that shardio raises, and the argument checks that they share."""

import numbers
import re
from collections.abc import Iterable


class ShardError(Exception):
    """The base of all shardio errors."""


class CorruptError(ShardError):
    """Stored bytes are not the ones that were written."""


class InputError(ShardError):
    """The data given to shardio is malformed or inconsistent."""


class StorageError(ShardError):
    """A file could not be found, read or written."""


class UsageError(ShardError, ValueError):
    """An argument is wrong, or does not fit the dataset."""


class ShardWarning(UserWarning):
    """Something allowed that is probably a mistake."""


def whole_number(name: str, value: object, least: int | None = 1) -> int:
    """Return an argument as an int, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or (least is not None and int(value) < least):
        floor = "" if least is None else f" of at least {least}"
        raise UsageError(f"{name} must be a whole number{floor}, not {value!r}")
    return int(value)


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from text such as 100KB (decimal) or 64MiB (binary)."""
    if not isinstance(size, str):
        return whole_number("a size", size)
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i)?)?b?", size.strip().lower())
    value = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not value:
        raise UsageError(f"{size!r} is not a size such as 500KB, 64MB or 1GiB")
    return value


def name_list(names: str | Iterable[str]) -> list[str]:
    """Take one name as a list of one, not as its letters."""
    return [names] if isinstance(names, str) else list(names)


def listing(items: Iterable[object], most: int = 12) -> str:
    """Show a few items in a message."""
    shown = [repr(item) for item in items]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return (", ".join(shown[:most]) or "none") + more
