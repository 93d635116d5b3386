"""A function over runs of a dataset's blocks, as parts for the writer. Each worker reads its own records."""

import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from shardio.errors import UsageError
from shardio.format.chunk import Array
from shardio.read.opened import OpenSubset
from shardio.read.reader import Record, RecordDecoder
from shardio.sources.objects import snapshot
from shardio.sources.parts import Place, Records, group_into_runs

# Takes a block's records and where they are from. Gives new records, each with the place that it came of.
Step = Callable[[list[Record], list[Place]], Iterable[tuple[Any, Place]]]

_LEAST_PARTS, _MOST_BLOCKS = 64, 16  # a function may be slow, so even a small source is cut finely


@dataclass(eq=False)
class Work:
    source: OpenSubset
    columns: list[str]
    step: Step

    def parts(self, key: str, forked: bool) -> list["BlockPart"]:
        """Where they are cut depends on the source alone, and so do the bytes of the result."""
        counts = self.source.sizes()
        blocks = np.flatnonzero(counts)
        each, parcel = min(max(len(blocks) // _LEAST_PARTS, 1), _MOST_BLOCKS), _Parcel(self, forked)
        runs = (blocks[first : first + each] for first in range(0, len(blocks), each))
        return [BlockPart(parcel, run, int(counts[run].sum()), key) for run in runs]

    def run(self, block: int) -> Iterable[tuple[Any, Place]]:
        store, rows = self.source.store, self.source.rows(block)
        places = [Place(store.folder.label, at, "example") for at in (store.table.starts[block] + rows).tolist()]
        return self.step(RecordDecoder(store, self.columns).in_block(block, rows), places)


class _Parcel:
    """Takes work to workers. Forked ones have it already, lambdas and all; for the others it is pickled once."""

    def __init__(self, work: Work, forked: bool) -> None:
        self.work, self._forked = work, forked
        _parcels[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return (_inherited, (id(self),)) if self._forked else (_unpickled, (self._pickled,))

    @cached_property
    def _pickled(self) -> bytes:
        pickler = pickle
        with suppress(ImportError):
            pickler = import_module("cloudpickle")
        try:
            return bytes(pickler.dumps(self.work))
        except Exception as error:
            hint = ". Define it at the top of a module, or pip install cloudpickle" * (pickler is pickle)
            raise UsageError(f"the function cannot be sent to the workers: {error}{hint}") from error


_parcels: weakref.WeakValueDictionary[int, _Parcel] = weakref.WeakValueDictionary()


def _inherited(number: int) -> _Parcel:
    return _parcels[number]


@lru_cache(1)  # so that a worker loads the index, the dictionaries and the function once
def _unpickled(data: bytes) -> _Parcel:
    return _Parcel(pickle.loads(data), forked=False)


@dataclass(frozen=True)
class BlockPart:
    parcel: _Parcel
    blocks: Array
    size: int  # in examples
    result: str  # the key of the result
    continues: bool = False

    def key(self) -> str:
        return f"{self.result} {self.blocks.tolist()}"

    def read(self) -> Iterator[Records]:
        made = (each for block in self.blocks.tolist() for each in self.parcel.work.run(block))
        return group_into_runs((*snapshot(record), place) for record, place in made)
