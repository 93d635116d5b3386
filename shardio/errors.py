"""The public errors and the warning that shardio raises, and the argument checks that all packages share."""

import numbers
import re
from collections.abc import Iterable

_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) *(?:(?P<prefix>[kmgt])(?P<binary>i)?)?b?")
_PREFIX_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


class ShardError(Exception):
    """The base of all the errors that shardio raises. Each message names the cause, and the place if there is one.

    Example:
        >>> from shardio import ShardError, ShardReader
        >>> try:
        ...     reader = ShardReader("nowhere/")
        ... except ShardError:
        ...     reader = ShardReader("out/")
    """


class CorruptError(ShardError):
    """The stored bytes of a dataset are not the ones that were written. `shardio verify` names every damaged file.

    Example:
        >>> from shardio import CorruptError, ShardReader
        >>> try:
        ...     records = list(ShardReader("out/"))
        ... except CorruptError as error:
        ...     print(f"Copy the dataset again: {error}")
    """


class InputError(ShardError):
    """The data that was given to shardio is malformed or inconsistent.

    Example:
        >>> from shardio import InputError, write_shards
        >>> try:
        ...     write_shards([{"token": ["a", "b"], "tag": ["O"]}], "uneven/")
        ... except InputError:
        ...     print("Each token needs a tag.")
        Each token needs a tag.
    """


class StorageError(ShardError):
    """A file could not be found, read or written, on a disk or on a server.

    Example:
        >>> from shardio import ShardReader, StorageError
        >>> try:
        ...     ShardReader("nowhere/")
        ... except StorageError:
        ...     print("There is no dataset yet.")
        There is no dataset yet.
    """


class UsageError(ShardError, ValueError):
    """An argument is wrong, or does not fit the dataset. It is also a ValueError.

    Example:
        >>> from shardio import ShardReader, UsageError
        >>> try:
        ...     ShardReader("out/", columns=["lemma"])
        ... except UsageError:
        ...     print("The dataset has no lemmas.")
        The dataset has no lemmas.
    """


class NoColumnError(UsageError, KeyError):
    """A batch or a mapping of vocabularies has no such column. It is a KeyError too, as users of `x[name]` expect."""

    __str__ = UsageError.__str__


class ShardWarning(UserWarning):
    """Warns of something that is allowed, but is probably a mistake.

    Example:
        >>> import warnings
        >>> from shardio import ShardReader, ShardWarning
        >>> with warnings.catch_warnings(action="error", category=ShardWarning):  # Raise them instead.
        ...     reader = ShardReader("out/")
    """


def whole_number(name: str, value: object, least: int | None = 1) -> int:
    """Returns the argument called `name` as an int. Raises unless it is an integer of at least `least`."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and (least is None or int(value) >= least):
        return int(value)
    bound = "" if least is None else f" of at least {least}"
    raise UsageError(f"{name} must be a whole number{bound}, not {value!r}")


def parse_size(size: int | str) -> int:
    """Returns a size in bytes, from a number or from text such as 100KB (decimal) or 64MiB (binary)."""
    if not isinstance(size, str):
        return whole_number("a size", size)
    match = _SIZE.fullmatch(size.strip().lower())
    if match:
        base = 1024 if match["binary"] else 1000
        size_in_bytes = int(float(match["number"]) * base ** _PREFIX_POWERS[match["prefix"]])
        if size_in_bytes > 0:
            return size_in_bytes
    raise UsageError(f"{size!r} is not a size such as 500KB, 64MB or 1GiB")


def name_list(names: str | Iterable[str]) -> list[str]:
    """Returns one name or several as a list, so that a single name is not taken for its letters."""
    return [names] if isinstance(names, str) else list(names)


def listing(items: Iterable[object], most: int = 12) -> str:
    """Returns the reprs of the first few items, and the number of the rest, for use in a message."""
    reprs = [repr(item) for item in items]
    shown = ", ".join(reprs[:most]) or "none"
    return f"{shown} and {len(reprs) - most:,} more" if len(reprs) > most else shown
