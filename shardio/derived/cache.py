"""The folder of derived datasets: how each result is named, and how it comes to be written only once."""

import hashlib
import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import orjson

from shardio.errors import UsageError
from shardio.format import manifest
from shardio.format.manifest import Column
from shardio.read.subset import OpenSubset
from shardio.storage.folder import open_folder
from shardio.storage.interface import PathLike, StorageOptions
from shardio.storage.settings import cache_folder
from shardio.write.commit import BusyError, OccupiedError
from shardio.write.options import WriteOptions


class ResultCache:
    """A folder with one dataset for each result. A result is never replaced or evicted."""

    def __init__(self, path: PathLike | None, storage_options: StorageOptions) -> None:
        self._folder = open_folder(cache_folder("derived") if path is None else path, storage_options)

    def name(self, title: str, source: OpenSubset, columns: list[str], options: WriteOptions, recipe: object) -> str:
        """Returns a result's name, which ends in a hash of all that shapes the result.

        Args:
            title: A word for people to know the result by.
            source: The dataset, or the subset of one, that is read.
            columns: The source's columns that are read.
            options: How the result is written.
            recipe: Plain values that stand for what is done to the records.
        """
        store = source.store
        if f"{self._folder.path}/".startswith(f"{store.folder.path}/"):
            raise UsageError(f"cache_dir is inside the source, {store.folder.label}: choose a folder apart from it")
        key = f"({store.manifest.digest!a}, {source.subset.key!a}, {columns!a}, {_options_key(options)}, {recipe!a})"
        prefix = re.sub(r"[^A-Za-z0-9_]", "", title)[:40]
        return f"{prefix}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"

    def path(self, name: str) -> str:
        """Returns the path or URL of a result, with any login that is needed to open it."""
        return self._folder.full_path(name)

    def has(self, name: str) -> bool:
        return self._folder.child(name).exists(manifest.NAME)

    def release_fingerprint(self, name: str) -> str | None:
        """Returns the fingerprint that shardio 0.1.0 stored for the function that made a result, if any."""
        # A fingerprint is a hash of bytecode, so each version of Python has a file of its own.
        file = f".{name}.{sys.implementation.cache_tag}"
        return self._folder.read(file).decode(errors="replace") if self._folder.exists(file) else None

    def counts(self, name: str) -> Counter[str]:
        """Returns what was counted while a result was written, by this call or by an earlier one."""
        file = f".{name}.counts"
        return Counter(orjson.loads(self._folder.read(file)) if self._folder.exists(file) else ())

    def write_once(self, name: str, write: Callable[[str], Counter[str]]) -> bool:
        """Returns when a result exists. Of all the processes that ask for a missing one, one writes and the rest wait.

        Args:
            name: The result's name.
            write: Writes the result to the path that it is given, and returns the `counts` to keep beside it.

        Returns:
            Whether this call wrote the result.
        """
        folder = self._folder
        while not self.has(name):
            folder.make()
            lock_file = f".{name}.lock"
            with folder.lock(lock_file) as lock:
                if lock is None or self.has(name):
                    continue
                # Two processes may both believe that they hold the lock. The other's result is as good as this one's.
                with suppress(BusyError, OccupiedError):
                    if counts := write(self.path(name)):
                        folder.write(f".{name}.counts", orjson.dumps(counts))
                    return True
        return False


def _options_key(options: WriteOptions) -> str:
    """Returns the text that stands for the options in a result's name.

    shardio 0.1.0 hashed the reprs of its classes. They are spelled out here, so that its results are still found.
    """
    inherited = ", ".join(
        f"{name!a}: ({_column_key(column)}, {labels!a})" for name, (column, labels) in options.inherited.items()
    )
    return (
        f"Options(shard_size={options.shard_size}, labels={options.labels!a}, skip_bad={options.skip_bad}, "
        f"pads={options.pads!a}, inherited={{{inherited}}})"
    )


def _column_key(column: Column) -> str:
    column_type = f"Type(item={column.type.item!a}, is_list={column.type.is_list}, width={column.type.width})"
    dictionary = "None"
    if file := column.dictionary:
        dictionary = (
            f"FrameFile(name={file.name!a}, bytes={file.bytes}, sha256={file.sha256!a}, offset={file.offset}, "
            f"raw={file.raw}, crc={file.crc})"
        )
    return (
        f"Column(name={column.name!a}, type={column_type}, kind={column.kind!a}, pad={column.pad}, "
        f"optional={column.optional}, ordered={column.ordered}, vocab_size={column.vocab_size}, "
        f"dictionary={dictionary})"
    )
