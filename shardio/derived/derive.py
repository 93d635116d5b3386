"""`derive`, which maps, filters or flat-maps a dataset into a new one, and the job that it shares with `tokenize`.

A `Derivation` cuts its source into runs of blocks, and gives those to the writer as parts of an input. The workers of
the write then read their own records, and run the function on them.
"""

import os
import pickle
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from shardio.derived.cache import ResultCache
from shardio.derived.fingerprint import IncompleteFingerprintError, fingerprint, identity
from shardio.derived.function_hash import definition_of, hash_function
from shardio.errors import InputError, ShardError, ShardWarning, UsageError, whole_number
from shardio.parallel import cores
from shardio.read.mixture import Mixture
from shardio.read.reader import Record, RecordDecoder
from shardio.read.store import Store
from shardio.read.subset import OpenSubset, Subset
from shardio.sources.objects import snapshot
from shardio.sources.parts import Occurrence, Place, Records, group_into_runs
from shardio.storage.interface import PathLike, StorageOptions
from shardio.write.options import Labels, Observer, WriteOptions
from shardio.write.pipeline import claim_output, write_dataset

RecordFunction = Callable[[Record], Mapping[str, Any] | Iterable[Mapping[str, Any]] | None]
# Takes the records of one block and their places. Yields new records, each with the place of the one that it came from.
# It may also yield an `Occurrence` of something that is to be counted.
BlockFunction = Callable[[list[Record], list[Place]], Iterable[tuple[Any, Place]]]

_LEAST_PARTS = 64  # A function may be slow, so even a small source is cut finely.
_MOST_BLOCKS_IN_PART = 16

# A function that changes its own state as it runs, as by loading a model on first use, is still the same function.
# For each function's definition, this maps the name that a call would get after its run to the name of its result.
_names_after_runs: weakref.WeakKeyDictionary[object, dict[str, str]] = weakref.WeakKeyDictionary()


def derive(
    source: PathLike | Subset,
    function: RecordFunction,
    *,
    version: str | int,
    columns: str | Iterable[str] | None = None,
    labels: Labels = (),
    cache_dir: PathLike | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> str:
    """Runs a function over the records of a dataset, and stores what it returns as a new dataset, in the same order.

    The result is cached, so a later call with the same source, function and version returns at once. A change in the
    function's code, or in a value that it uses, gives a new result. Every rank of a job may make the same call: one
    writes, and the others wait for it.

    Args:
        source: A dataset's folder or URL, or a subset of one from `split` or `head`.
        function: Takes a record as it was written. Returns a dict, a list or iterator of dicts, or None to leave the
            record out.
        version: Change this when something outside the program changes, such as a file that the function reads.
        columns: The fields that the function gets. All by default.
        labels: More columns of labels: their names, or a dict from each name to its labels in the order of their ids.
            The source's label columns keep their ids, unless they are named here.
        cache_dir: The folder or URL that holds results. By default it is `derived` in the folder `SHARDIO_CACHE`.
        workers: How many local processes run the function. By default there is one for each core.
        executor: Runs the function in place of local processes, for example on a Dask cluster.
        storage_options: Options for the file system of every URL.

    Returns:
        The path or URL of the new dataset.

    Example:
        >>> from shardio import ShardReader, derive
        >>> def first_words(record):
        ...     return {"token": record["token"][:3], "tag": record["tag"][:3]}
        >>> path = derive("out/", first_words, version=1, cache_dir="derived/")
        >>> max(len(record["token"]) for record in ShardReader(path))
        3
    """
    if not callable(function):
        raise UsageError(f"function must be a function of one record, not {function!r:.60}")
    if type(version) not in (str, int):
        raise UsageError(f"version must be a string or a whole number, not {version!r:.60}")
    if isinstance(source, Mixture):
        raise UsageError("derive takes one dataset, not a mixture: derive each of its sources, and mix the results")
    if not isinstance(source, str | os.PathLike | Subset):
        raise UsageError(
            f"source must be a dataset's path or URL, or a subset of one, not a {type(source).__name__}. "
            "For a reader or a dataset object, give the path that it was opened with"
        )
    writer = DerivationWriter(workers, executor, storage_options)
    cache = ResultCache(cache_dir, storage_options)
    data = OpenSubset.of(source, storage_options)
    column_names = [column.name for column in data.store.select(columns)]
    options = inherit_options(WriteOptions.of(labels=labels), data.store, column_names)
    title = getattr(function, "__name__", "derived")
    name_for = partial(cache.name, title, data, column_names, options)

    digest, unhashable = hash_function(function)
    if unhashable:
        warnings.warn(
            f"derive cannot fingerprint these values that the function uses: {', '.join(unhashable)}. "
            "If one of them changes, give another version, or you will get the old result",
            ShardWarning,
            stacklevel=2,
        )
    name = name_for(recipe=(version, digest))
    names_after_runs = _names_after_runs.setdefault(definition_of(function), {})
    for candidate in (name, names_after_runs.get(name)):
        if candidate and cache.has(candidate):
            return cache.path(candidate)
    with suppress(IncompleteFingerprintError):
        release_name = name_for(recipe=(version, identity(function)))
        if cache.has(release_name) and cache.release_fingerprint(release_name) == fingerprint(function):
            return cache.path(release_name)

    derivation = Derivation(data, column_names, partial(map_records, function), options, key=name)
    if cache.write_once(name, partial(writer.write, derivation)):
        names_after_runs[name_for(recipe=(version, hash_function(function).digest))] = name
    return cache.path(name)


def inherit_options(options: WriteOptions, source: Store, column_names: list[str]) -> WriteOptions:
    """Returns options under which columns that keep their names keep the source's label ids, pads and tokenizer."""
    tokenizer = source.manifest.tokenizer if "input_ids" in column_names else None
    return replace(options.inheriting(source, {name: name for name in column_names}), tokenizer=tokenizer)


def map_records(function: RecordFunction, records: list[Record], places: list[Place]) -> Iterator[tuple[Any, Place]]:
    """Calls the user's function on each record. With `function` bound, this is a `BlockFunction`."""
    for record, place in zip(records, places, strict=True):
        try:
            result: object = function(record)
            if isinstance(result, list | tuple | Iterator):
                for new_record in result:
                    yield new_record, place
                continue
        except Exception as error:
            # The error is wrapped, since an InputError would make the write discard the parts that it has finished.
            raise ShardError(f"{place}: the function raised {type(error).__name__}: {error}") from error
        if isinstance(result, Mapping):
            yield result, place
        elif result is not None:
            raise UsageError(
                f"{place}: the function gave {result!r:.60}, but must return a dict, a list of dicts or None. "
                "A filter returns the record to keep it, and None to leave it out"
            )


@dataclass(frozen=True)
class Derivation:
    """What to compute: a function of some columns of a source, and the options that its records are written with."""

    source: OpenSubset
    columns: list[str]
    function: BlockFunction
    options: WriteOptions
    key: str  # A write that was interrupted is resumed only by one with the same key.

    def run(self, block: int) -> Iterable[tuple[Any, Place]]:
        """Returns the new records that one block of the source gives."""
        store, rows = self.source.store, self.source.rows(np.array([block]))
        records = RecordDecoder(store, self.columns).in_block(block, rows)
        positions = (store.table.starts[block] + rows).tolist()
        return self.function(records, [Place(store.folder.label, position, "example") for position in positions])


class DerivationWriter:
    """Writes the results of derivations, with local processes or on an executor."""

    def __init__(self, workers: int | None, executor: Executor | None, storage_options: StorageOptions) -> None:
        self._workers = cores() if workers is None else max(whole_number("workers", workers, 0), 1)
        self._executor = executor
        self._storage_options = storage_options

    def write(self, derivation: Derivation, path: str) -> Counter[str]:
        """Writes a result to a path, and returns the totals of what its function counted."""
        label = derivation.source.store.folder.label
        parts = self._cut_into_parts(derivation)
        if not parts:
            raise InputError(f"the source, {label}, gives no examples to derive from")
        observer = _DerivationLog(len(parts), label)
        with claim_output(path, self._storage_options) as output:
            write_dataset(
                output,
                derivation.options,
                parts=parts,
                workers=self._workers,
                executor=self._executor,
                observer=observer,
            )
        return observer.counts

    def _cut_into_parts(self, derivation: Derivation) -> list["_BlocksPart"]:
        """The cuts depend on the source alone, so the result has the same bytes for any workers."""
        shared = _SharedDerivation(derivation, is_inherited=self._executor is None and sys.platform == "linux")
        examples = derivation.source.sizes()
        blocks = np.flatnonzero(examples)
        per_part = min(max(len(blocks) // _LEAST_PARTS, 1), _MOST_BLOCKS_IN_PART)
        runs = [blocks[first : first + per_part] for first in range(0, len(blocks), per_part)]
        return [_BlocksPart(shared, run.tolist(), int(examples[run].sum())) for run in runs]


@dataclass(frozen=True)
class _BlocksPart:
    """The new records of some blocks of the source, as a `Part` of the writer's input. Its size is in examples."""

    shared: "_SharedDerivation"
    blocks: list[int]
    size: int
    continues: bool = False

    def key(self) -> str:
        return f"{self.shared.derivation.key} {self.blocks}"

    def read(self) -> Iterator[Records]:
        return group_into_runs(self._snapshots())

    def _snapshots(self) -> Iterator[tuple[Any, int, Place]]:
        """Copies each record as it comes, because a function may yield one dict again with other values."""
        for block in self.blocks:
            for record, place in self.shared.derivation.run(block):
                copy, size = (record, 0) if isinstance(record, Occurrence) else snapshot(record)
                yield copy, size, place


class _SharedDerivation:
    """Carries a derivation to the workers within each of its parts.

    A forked worker has inherited the derivation, so only its id is sent, and the function need not be picklable. For
    other workers it is pickled once, and each of them unpickles it once.
    """

    def __init__(self, derivation: Derivation, is_inherited: bool) -> None:
        self.derivation = derivation
        self._is_inherited = is_inherited
        _shared_by_id[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return (_find_inherited, (id(self),)) if self._is_inherited else (_unpickle_once, (self._pickled,))

    @cached_property
    def _pickled(self) -> bytes:
        try:
            from cloudpickle import dumps

            advice = ""
        except ImportError:
            dumps = pickle.dumps
            advice = ". Define it at the top of a module, or pip install cloudpickle"
        try:
            return bytes(dumps(self.derivation))
        except Exception as error:
            raise UsageError(f"the function cannot be sent to the workers: {error}{advice}") from error


_shared_by_id: weakref.WeakValueDictionary[int, _SharedDerivation] = weakref.WeakValueDictionary()


def _find_inherited(shared_id: int) -> _SharedDerivation:
    return _shared_by_id[shared_id]


@lru_cache(1)
def _unpickle_once(pickled: bytes) -> _SharedDerivation:
    return _SharedDerivation(pickle.loads(pickled), is_inherited=False)


class _DerivationLog(Observer):
    """Keeps the `counts` of a write. If no part gives an example, it names the likely cause before the writer can."""

    def __init__(self, parts: int, source_label: str) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self._parts_left = parts
        self._examples = 0
        self._source_label = source_label

    def counted(self, occurrence: Occurrence, first_place: Place) -> None:
        self.counts[occurrence.what] = occurrence.count

    def parsed(self, size: int, examples: int) -> None:
        self._parts_left -= 1
        self._examples += examples
        if not self._parts_left and not self._examples:
            raise InputError(
                f"the function kept no example of {self._source_label}: it must return the records to keep"
            )
