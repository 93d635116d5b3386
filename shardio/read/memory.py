"""The in-memory cache: frames that were read, checked and decompressed once."""

from collections.abc import Hashable
from typing import Any

_ENTRY = 250  # bytes that a key and its place in the dict take


class FrameCache:
    """Fills up and then keeps what it has: an epoch visits every block, so evicting would leave nothing to find."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0
        self._kept: dict[Hashable, bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameCache, (self._limit,)

    def get(self, key: Hashable) -> bytes | None:
        return self._kept.get(key)

    def offer(self, key: Hashable, data: Any) -> None:
        if self._used + len(data) + _ENTRY <= self._limit and key not in self._kept:
            self._used += len(data) + _ENTRY
            self._kept[key] = bytes(data)
