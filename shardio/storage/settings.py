"""The settings for downloads. They belong to the machine, so they come from environment variables."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from shardio.errors import UsageError, parse_size

T = TypeVar("T", int, float)
_OFF = ("off", "0", "false", "no", "none")


class Settings(NamedTuple):
    """How downloads are cached, and how long a request is tried."""

    cache_folder: str | None  # None if the cache is off.
    cache_size: int  # In bytes.
    timeout: float  # The seconds for which a server may be silent.
    retries: int
    throttle_wait: float  # The seconds for which a throttled request is repeated without using up its retries.

    @classmethod
    def read(cls) -> "Settings":
        is_cache_off = os.environ.get("SHARDIO_CACHE", "").lower() in _OFF
        # Whoever has set the number of retries expects it to limit every request.
        throttle_wait = "0" if os.environ.get("SHARDIO_RETRIES") else "300"
        return cls(
            None if is_cache_off else cache_folder("downloads"),
            _number("SHARDIO_CACHE_SIZE", "10GB", parse_size, 1, "a size such as 500MB (SHARDIO_CACHE=off for none)"),
            _number("SHARDIO_TIMEOUT", "30", float, 0.001, "a number of seconds"),
            _number("SHARDIO_RETRIES", "7", int, 0, "a whole number"),
            _number("SHARDIO_THROTTLE_WAIT", throttle_wait, float, 0.0, "a number of seconds"),
        )


def cache_folder(name: str) -> str:
    """The absolute path of a subfolder of shardio's cache."""
    root = os.environ.get("SHARDIO_CACHE", "")
    if root.lower() in ("", *_OFF):
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardio")
    return os.path.join(os.path.abspath(os.path.expanduser(root)), name)


def _number(variable: str, default: str, parse: Callable[[str], T], minimum: T, expected: str) -> T:
    text = os.environ.get(variable) or default
    try:
        value = parse(text)
        if minimum <= value < math.inf:
            return value
    except ValueError:
        pass
    raise UsageError(f"{variable} must be {expected}, not {text!r}")
