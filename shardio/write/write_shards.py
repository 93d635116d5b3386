"""write_shards: a dataset from any source, in one call."""

import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from shardio.errors import InputError, ShardWarning, UsageError, listing, whole_number
from shardio.format.manifest import Manifest
from shardio.parallel import cores
from shardio.sources.options import SourceOptions
from shardio.sources.parts import Place
from shardio.sources.source import Source
from shardio.storage.folders import StorageOptions
from shardio.storage.local import PathLike
from shardio.write.convert import convert
from shardio.write.executors import Guarded, explaining_losses
from shardio.write.observer import Observer
from shardio.write.options import SHARD_SIZE, Labels, WriteOptions
from shardio.write.output import writable

_MOST_SHOWN = 10


def write_shards(
    source: PathLike | Iterable[PathLike] | Iterable[Mapping[str, Any]],
    path: PathLike,
    *,
    format: str | None = None,
    encoding: str | None = None,
    eos: str | None = None,
    fields: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    labels: Labels = (),
    shard_size: int | str = SHARD_SIZE,
    append: bool = False,
    overwrite: bool = False,
    shuffle: bool = False,
    seed: int = 0,
    skip_bad: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> int:
    """Write files, folders, globs, a Hugging Face dataset or any iterable of dicts to a dataset at `path`.

    The options are those of `shardio write`. Returns the number of examples written; what is left out is told in
    a warning. With an `executor`, both phases run on it, and its workers must see the input and the output.
    """
    options = WriteOptions.of(shard_size, labels, skip_bad)
    if not isinstance(executor, Executor | None):
        raise UsageError(
            f"executor must be a concurrent.futures.Executor, such as Dask's client.get_executor(), "
            f"not a {type(executor).__name__}"
        )
    tally = _Tally()
    write_source(
        source,
        path,
        SourceOptions.of(format, encoding, eos, fields, rename, storage_options),
        options,
        append=append,
        overwrite=overwrite,
        shuffle_seed=seed if shuffle else None,
        workers=workers,
        executor=executor,
        observer=tally,
    )
    for note in tally.notes:
        warnings.warn(note, ShardWarning, stacklevel=2)
    if tally.omissions:
        head = f"{writable(path, storage_options).label} was written without {tally.omissions:,} of its inputs:"
        warnings.warn("\n".join([head, *tally.shown]), ShardWarning, stacklevel=2)
    return tally.examples


def write_source(
    source: Any,
    path: PathLike,
    reading: SourceOptions,
    options: WriteOptions,
    *,
    append: bool,
    overwrite: bool,
    shuffle_seed: int | None,
    workers: int | None,
    executor: Executor | None,
    observer: Observer,
) -> Manifest:
    """What `write_shards` and the command have in common."""
    usual = 1 if executor else cores()
    workers = usual if workers is None else max(whole_number("workers", workers, 0), 1)
    out = writable(path, reading.storage_options)
    reading = replace(reading, executor=executor and Guarded(executor))
    with explaining_losses():
        found = Source.of(source, reading, out.path, observer.left_out, observer.note)
    observer.expect(found.size)
    return convert(
        found.parts,
        path,
        _with_label_names(options, found),
        append=append,
        overwrite=overwrite,
        workers=workers,
        shuffle_seed=shuffle_seed,
        observer=observer,
        executor=executor,
        storage_options=reading.storage_options,
    )


def _with_label_names(options: WriteOptions, source: Source) -> WriteOptions:
    """Int labels get the names that the source has for them. The user may give others, but not move them."""
    for name, own in source.labels.items():
        ids = {label: number for number, label in enumerate(own)}
        if any(ids.get(label, number) != number for number, label in enumerate(options.labels.get(name) or ())):
            raise InputError(
                f"field {name!r} holds ints that the input names {listing(own)}, and another order would change "
                "their meaning: give that order, or leave out --labels"
            )
    names = {name: order for name, order in source.labels.items() if options.labels.get(name) is None}
    return replace(options, labels={**options.labels, **WriteOptions.of(labels=names).labels})


class _Tally(Observer):
    def __init__(self) -> None:
        self.examples = self.omissions = 0
        self.shown: list[str] = []
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        self.notes.append(text)

    def parsed(self, size: int, examples: int) -> None:
        self.examples += examples

    def skipped(self, place: Place, reason: str) -> None:
        self.left_out(f"{place}: {reason}")

    def left_out(self, why: str) -> None:
        self.omissions += 1
        if self.omissions <= _MOST_SHOWN:
            self.shown.append(why)
