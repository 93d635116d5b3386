"""Where derived datasets are kept, and how each comes to be written once."""

import hashlib
import os
import re
import sys
from concurrent.futures import Executor
from dataclasses import dataclass

from shardio.derived.parts import Work
from shardio.errors import InputError, UsageError, whole_number
from shardio.format import manifest
from shardio.pool import cores
from shardio.storage.folders import StorageOptions, open_folder
from shardio.storage.local import Folder, PathLike
from shardio.write.convert import convert
from shardio.write.observer import Observer
from shardio.write.options import Options


@dataclass(frozen=True)
class Cache:
    """A folder of results, and the means to make those that it lacks."""

    folder: Folder
    workers: int
    executor: Executor | None
    storage_options: StorageOptions

    @classmethod
    def of(
        cls, path: PathLike | None, workers: int | None, executor: Executor | None, storage_options: StorageOptions
    ) -> "Cache":
        if path is None:
            path = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardio", "derived")
        workers = cores() if workers is None else max(whole_number("workers", workers, 0), 1)
        return cls(open_folder(path, storage_options), workers, executor, storage_options)

    def name(self, title: str, work: Work, options: Options, recipe: object) -> str:
        """A result's name holds all that shapes it, so there is nothing to check or to replace."""
        source = work.store.folder
        if (self.folder.path + "/").startswith(source.path + "/"):
            raise UsageError(f"cache_dir is inside the source, {source.label}: choose a folder apart from it")
        key = ascii((work.store.manifest.digest, work.subset.key, work.columns, options, recipe))
        return f"{re.sub(r'[^A-Za-z0-9_]', '', title)[:40]}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"

    def path(self, name: str) -> str:
        return self.folder.locate(name)

    def make(self, name: str, work: Work, options: Options) -> bool:
        """Return when the result is there. True if this call wrote it."""
        result = open_folder(self.path(name), self.storage_options)
        while not result.exists(manifest.NAME):
            self.folder.make()
            with self.folder.lock(f".{name}.lock") as locked:  # each try waits a while; a dead writer's lock is free
                if locked and not result.exists(manifest.NAME):
                    self._write(name, work, options)
                    return True
        return False

    def _write(self, name: str, work: Work, options: Options) -> None:
        parts = work.parts(name, forked=self.executor is None and sys.platform == "linux")
        if not parts:
            raise InputError(f"the source, {work.store.folder.label}, gives no examples to derive from")
        convert(
            parts,
            self.path(name),
            options,
            workers=self.workers,
            executor=self.executor,
            storage_options=self.storage_options,
            observer=_NotEmpty(len(parts), work.store.folder.label),
        )


class _NotEmpty(Observer):
    def __init__(self, parts: int, source: str) -> None:
        self._left, self._examples, self._source = parts, 0, source

    def parsed(self, size: int, examples: int) -> None:
        self._left, self._examples = self._left - 1, self._examples + examples
        if not self._left and not self._examples:
            raise InputError(f"the function kept no example of {self._source}: it must return the records to keep")
