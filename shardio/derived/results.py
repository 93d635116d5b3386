"""Where derived datasets are kept, and how each comes to be written once."""

import hashlib
import os
import re
import sys
import warnings
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass

from shardio.derived.lease import lease
from shardio.derived.parts import Work
from shardio.errors import InputError, ShardWarning, UsageError, whole_number
from shardio.format import manifest
from shardio.format.manifest import Column
from shardio.parallel import cores
from shardio.storage.folders import StorageOptions, open_folder
from shardio.storage.local import Folder, PathLike
from shardio.storage.remote import RemoteFolder
from shardio.storage.settings import cache_folder
from shardio.storage.urls import is_url
from shardio.write import BusyError, Observer, OccupiedError, WriteOptions, write_parts


@dataclass(frozen=True)
class Results:
    """A folder of results, and the means to make those that it lacks."""

    folder: Folder
    root: str  # as it is opened, so a URL still has its login
    workers: int
    executor: Executor | None
    storage_options: StorageOptions

    @classmethod
    def of(
        cls, path: PathLike | None, workers: int | None, executor: Executor | None, storage_options: StorageOptions
    ) -> "Results":
        path = cache_folder("derived") if path is None else path
        workers = cores() if workers is None else max(whole_number("workers", workers, 0), 1)
        folder = open_folder(path, storage_options)
        return cls(folder, os.fspath(path) if folder.remote else folder.path, workers, executor, storage_options)

    def name(self, title: str, work: Work, options: WriteOptions, recipe: object) -> str:
        """A result's name holds all that shapes it, so there is nothing to check or to replace."""
        store = work.source.store
        if (self.folder.path + "/").startswith(store.folder.path + "/"):
            raise UsageError(f"cache_dir is inside the source, {store.folder.label}: choose a folder apart from it")
        source = f"{store.manifest.digest!a}, {work.source.subset.key!a}, {work.columns!a}"
        key = f"({source}, {_options_key(options)}, {recipe!a})"
        return f"{re.sub(r'[^A-Za-z0-9_]', '', title)[:40]}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"

    def path(self, name: str) -> str:
        return extended(self.root, "/" + name)

    def make(self, name: str, work: Work, options: WriteOptions, made_by: str = "") -> bool:
        """Return when the result is there. True if this call wrote it. `made_by` stands for the user's function."""
        folder, result, lock = self.folder, open_folder(self.path(name), self.storage_options), f".{name}.lock"
        while not result.exists(manifest.NAME):
            folder.make()
            with lease(folder, lock) if isinstance(folder, RemoteFolder) else folder.lock(lock) as held:
                if held and not result.exists(manifest.NAME):
                    if made_by:
                        folder.write(_note(name), made_by.encode())
                    with suppress(BusyError, OccupiedError):  # a rival's commit is as good as ours
                        self._write(name, work, options, made_by)
                        return True
        if made_by and folder.exists(_note(name)) and folder.read(_note(name)) != made_by.encode():
            warnings.warn(
                f"{result.label} is reused, but the function or a value that it uses has changed since that was "
                "written. To run it again, give another version",
                ShardWarning,
                stacklevel=3,
            )
        return False

    def _write(self, name: str, work: Work, options: WriteOptions, made_by: str) -> None:
        # The parts of a broken run serve only the same function, or a result could be half of each.
        parts = work.parts(name + made_by, forked=self.executor is None and sys.platform == "linux")
        label = work.source.store.folder.label
        if not parts:
            raise InputError(f"the source, {label}, gives no examples to derive from")
        write_parts(
            parts,
            self.path(name),
            options,
            workers=self.workers,
            executor=self.executor,
            storage_options=self.storage_options,
            observer=_NotEmpty(len(parts), label),
        )


def _options_key(options: WriteOptions) -> str:
    """Returns the text that stands for the options in a result's name.

    The first release hashed the reprs of its classes. They are spelled out here, so that its results are still found.
    """
    inherited = ", ".join(
        f"{name!a}: ({_column_key(column)}, {labels!a})" for name, (column, labels) in options.inherited.items()
    )
    return (
        f"Options(shard_size={options.shard_size}, labels={options.labels!a}, skip_bad={options.skip_bad}, "
        f"pads={options.pads!a}, inherited={{{inherited}}})"
    )


def _column_key(column: Column) -> str:
    file, dictionary = column.dictionary, "None"
    if file is not None:
        dictionary = (
            f"FrameFile(name={file.name!a}, bytes={file.bytes}, sha256={file.sha256!a}, offset={file.offset}, "
            f"raw={file.raw}, crc={file.crc})"
        )
    column_type = f"Type(item={column.type.item!a}, is_list={column.type.is_list}, width={column.type.width})"
    return (
        f"Column(name={column.name!a}, type={column_type}, kind={column.kind!a}, pad={column.pad}, "
        f"optional={column.optional}, ordered={column.ordered}, vocab_size={column.vocab_size}, "
        f"dictionary={dictionary})"
    )


def _note(name: str) -> str:
    return f".{name}.{sys.implementation.cache_tag}"  # each Python has bytecode of its own


def extended(path: str, text: str) -> str:
    """A web address may end with a query, which stays last."""
    base, *query = path.partition("?") if is_url(path) and path.startswith("http") else (path,)
    return base.rstrip("/") + text + "".join(query)


class _NotEmpty(Observer):
    def __init__(self, parts: int, source: str) -> None:
        self._left, self._examples, self._source = parts, 0, source

    def parsed(self, size: int, examples: int) -> None:
        self._left, self._examples = self._left - 1, self._examples + examples
        if not self._left and not self._examples:
            raise InputError(f"the function kept no example of {self._source}: it must return the records to keep")
