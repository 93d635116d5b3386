"""Join whole datasets: the second phase of a write, alone."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor

from shardio.errors import InputError
from shardio.format.manifest import STAGING, Manifest
from shardio.read.commits import read_manifest
from shardio.storage.folders import StorageOptions, open_folder
from shardio.storage.local import PathLike
from shardio.write.finish import finish
from shardio.write.observer import Observer
from shardio.write.options import WriteOptions
from shardio.write.output import open_output, writable


def merge(
    datasets: Sequence[PathLike],
    path: PathLike,
    options: WriteOptions,
    *,
    append: bool = False,
    overwrite: bool = False,
    workers: int = 1,
    observer: Observer,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> Manifest:
    """`overwrite` may replace one of the inputs: its files are deleted only after the commit."""
    inputs, out = [open_folder(each, storage_options) for each in datasets], writable(path, storage_options)
    for folder in inputs:
        if folder.path == out.path and not overwrite:
            raise InputError(
                f"{out.label} is both an input and the output: "
                "to add the others to it, leave it out of the inputs and use --append; to replace it, use --overwrite"
            )
        if (folder.path + os.sep).startswith(out.locate(STAGING) + os.sep):
            raise InputError(f"{folder.label} is in the staging folder of {out.label}, which a write deletes")
        observer.parsed(0, read_manifest(folder).examples)
    with open_output(
        path, append=append, overwrite=overwrite, resumable=True, storage_options=storage_options
    ) as output:
        return finish(inputs, output, options, workers=workers, observer=observer, executor=executor)
