"""How remote data is fetched and cached. These belong to the machine, so they come from its environment."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from shardio.errors import UsageError, parse_size

T = TypeVar("T", int, float)
_OFF = ("off", "0", "false", "no", "none")


class Settings(NamedTuple):
    cache: str | None  # the folder; None if there is to be no cache
    cache_size: int
    timeout: float
    retries: int

    @classmethod
    def read(cls) -> "Settings":
        return cls(
            None if os.environ.get("SHARDIO_CACHE", "").lower() in _OFF else cache_folder("downloads"),
            _number("SHARDIO_CACHE_SIZE", "10GB", parse_size, 1, "a size such as 500MB (SHARDIO_CACHE=off for none)"),
            _number("SHARDIO_TIMEOUT", "30", float, 0.001, "a number of seconds"),
            _number("SHARDIO_RETRIES", "7", int, 0, "a whole number"),
        )


def cache_folder(name: str) -> str:
    root = os.environ.get("SHARDIO_CACHE", "")
    if root.lower() in ("", *_OFF):
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardio")
    return os.path.join(os.path.abspath(os.path.expanduser(root)), name)


def _number(name: str, default: str, parse: Callable[[str], T], least: T, expected: str) -> T:
    text = os.environ.get(name) or default
    try:
        if least <= (value := parse(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise UsageError(f"{name} must be {expected}, not {text!r}")
