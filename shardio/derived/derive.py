"""derive: map, filter and flat-map a dataset into new shards, once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

from shardio.derived.fingerprint import fingerprint, identity
from shardio.derived.parts import Work
from shardio.derived.results import Results
from shardio.errors import ShardError, UsageError
from shardio.read.opened import OpenSubset
from shardio.read.reader import Record
from shardio.read.subset import Subset
from shardio.sources.parts import Place
from shardio.storage.folders import StorageOptions
from shardio.storage.local import PathLike
from shardio.write import Labels, WriteOptions

Function = Callable[[Record], Mapping[str, Any] | Iterable[Mapping[str, Any]] | None]

# What a function became by running here. One that changes its own state, such as a memo or a count, is still the same.
_after_runs: dict[str, str] = {}


def derive(
    source: PathLike | Subset,
    function: Function,
    *,
    version: str | int,
    columns: str | Iterable[str] | None = None,
    labels: Labels = (),
    cache_dir: PathLike | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> str:
    """The path of a dataset of what `function` makes of each record. It is written unless it is there already.

    Args:
        function: Takes a record as written. Returns a dict, None to leave it out, or a list or iterator of dicts.
        version: Change it whenever the function would give other records. Until then, the result is reused.
        columns: The fields that the function gets. All by default.
        labels: More label columns, or orders for them. Those of the source keep their ids unless they are named here.
        cache_dir: The folder or URL that holds results. By default `derived` in the folder of SHARDIO_CACHE.
        executor: Runs the function, in place of `workers` local processes.
    """
    if not callable(function):
        raise UsageError(f"function must be a function of one record, not {function!r:.60}")
    if type(version) not in (str, int):
        raise UsageError(f"version must be a string or a whole number, not {version!r:.60}")
    results, data = Results.of(cache_dir, workers, executor, storage_options), OpenSubset.of(source, storage_options)
    work = Work(data, [column.name for column in data.store.select(columns)], partial(each_record, function))
    options = like_source(work, WriteOptions.of(labels=labels))
    name = results.name(getattr(function, "__name__", "derived"), work, options, (version, identity(function)))
    now = fingerprint(function)
    now = _after_runs.get(name + now, now)
    try:
        results.make(name, work, options, made_by=now)
    finally:
        _after_runs[name + fingerprint(function)] = now
    return results.path(name)


def like_source(work: Work, options: WriteOptions) -> WriteOptions:
    """Columns that keep their names keep their pad values and label ids."""
    store = work.source.store
    columns = store.select(work.columns)
    inherited = {
        column.name: (column, store.vocab(column.name).words if column.dictionary else None)
        for column in columns
        if column.kind == "labels"
    }
    return replace(options, inherited=inherited, pads={c.name: c.pad for c in columns if c.kind == "numbers" and c.pad})


def each_record(function: Function, records: list[Record], places: list[Place]) -> Iterator[tuple[Any, Place]]:
    for record, place in zip(records, places, strict=True):
        try:
            made: object = function(record)
            if isinstance(made, list | tuple | Iterator):
                yield from ((each, place) for each in made)
                continue
        except Exception as error:  # not as it is: a write drops its finished parts for an error that blames the input
            raise ShardError(f"{place}: the function raised {type(error).__name__}: {error}") from error
        if isinstance(made, Mapping):
            yield made, place
        elif made is not None:
            raise UsageError(
                f"{place}: the function gave {made!r:.60}, but must return a dict, a list of dicts or None. "
                "A filter returns the record to keep it, and None to leave it out"
            )
