"""SHIM"""

from collections.abc import Callable, Iterable
from typing import Any

from shardio.parallel import cancel_io, map_on_threads

dismiss = cancel_io


def each(work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    return list(map_on_threads(work, items, 32))
