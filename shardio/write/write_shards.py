"""write_shards: a dataset from any source, in one call."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from shardio.errors import InputError, ShardWarning, listing, whole_number
from shardio.pool import cores
from shardio.sources.base import Place
from shardio.sources.options import SourceOptions
from shardio.sources.source import Source
from shardio.storage.local import Folder, PathLike
from shardio.write.convert import convert
from shardio.write.observer import Observer
from shardio.write.options import SHARD_SIZE, Labels, Options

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
) -> int:
    """Write files, folders, globs, a Hugging Face dataset or any iterable of dicts to a dataset at `path`.

    The options are those of `shardio write`. Returns the number of examples written; what is left out is told in
    a warning.
    """
    options = Options.of(shard_size, labels, skip_bad)
    workers = cores() if workers is None else max(whole_number("workers", workers, 0), 1)
    tally = _Tally()
    reading = SourceOptions.of(format, encoding, eos, fields, rename)
    notes: list[str] = []
    found = Source.of(source, reading, Folder(path).path, tally.left_out, notes.append)
    convert(
        found.parts,
        path,
        with_label_names(options, found),
        append=append,
        overwrite=overwrite,
        workers=workers,
        shuffle_seed=seed if shuffle else None,
        observer=tally,
    )
    for note in notes:
        warnings.warn(note, ShardWarning, stacklevel=2)
    if tally.omissions:
        message = "\n".join([f"{os.fspath(path)} was written without {tally.omissions:,} of its inputs:", *tally.shown])
        warnings.warn(message, ShardWarning, stacklevel=2)
    return tally.examples


def with_label_names(options: Options, source: Source) -> Options:
    """Int labels get the names that the source has for them. The user may give others, but not move them."""
    for name, own in source.labels.items():
        ids = {label: number for number, label in enumerate(own)}
        if any(ids.get(label, number) != number for number, label in enumerate(options.labels.get(name) or ())):
            raise InputError(
                f"field {name!r} holds ints that the input names {listing(own)}, and another order would change "
                "their meaning: give that order, or leave out --labels"
            )
    names = {name: order for name, order in source.labels.items() if options.labels.get(name) is None}
    return replace(options, labels={**options.labels, **Options.of(labels=names).labels})


class _Tally(Observer):
    def __init__(self) -> None:
        self.examples = self.omissions = 0
        self.shown: list[str] = []

    def parsed(self, size: int, examples: int) -> None:
        self.examples += examples

    def skipped(self, place: Place, reason: str) -> None:
        self.left_out(f"{place}: {reason}")

    def left_out(self, what: str) -> None:
        self.omissions += 1
        if self.omissions <= _MOST_SHOWN:
            self.shown.append(what)
