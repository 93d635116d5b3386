"""Fetch what the plan will need next, while earlier work is being done."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from shardio.format.chunk import Array
from shardio.read.store import Store

T = TypeVar("T")


class Want(NamedTuple):
    """The pages of these blocks, which rise, and their frames in these columns."""

    store: Store
    blocks: Array
    columns: Sequence[str]


def ahead(jobs: Iterable[T], wants: Callable[[T], Iterable[Want]]) -> Iterator[T]:
    """The jobs, as they come. A local disk is read on demand."""
    return iter(jobs)
