"""How remote data is fetched and cached. These belong to the machine, so they come from its environment."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from shardio.errors import UsageError, parse_size

T = TypeVar("T", int, float)


class Settings(NamedTuple):
    cache: str | None  # the folder; None if there is to be no cache
    cache_size: int
    timeout: float
    retries: int

    @classmethod
    def read(cls) -> "Settings":
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        cache = os.environ.get("SHARDIO_CACHE") or os.path.join(home, "shardio")
        off = cache.lower() in ("off", "0", "false", "no", "none")
        return cls(
            None if off else os.path.join(os.path.abspath(os.path.expanduser(cache)), "downloads"),
            _number("SHARDIO_CACHE_SIZE", "10GB", parse_size, 1, "a size such as 500MB (SHARDIO_CACHE=off for none)"),
            _number("SHARDIO_TIMEOUT", "30", float, 0.001, "a number of seconds"),
            _number("SHARDIO_RETRIES", "7", int, 0, "a whole number"),
        )


def _number(name: str, default: str, parse: Callable[[str], T], least: T, expected: str) -> T:
    text = os.environ.get(name) or default
    try:
        if least <= (value := parse(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise UsageError(f"{name} must be {expected}, not {text!r}")
