"""The folder being written: who may write there, how a write is committed, and what is left afterwards."""

import hashlib
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from shardio.errors import CorruptError, InputError, ShardError, StorageError, UsageError, listing
from shardio.format import manifest
from shardio.format.manifest import LOCK, RECEIPT, STAGING, Manifest
from shardio.read.store import Store
from shardio.storage.folders import StorageOptions, open_folder
from shardio.storage.local import TEMPORARY, Folder, PathLike
from shardio.write.shuffle import SCRATCH

_LITTER = re.compile(r"(?i)\.DS_Store|\._.*|\.gitkeep|\.gitignore|Thumbs\.db|desktop\.ini")
_STEP = 4 << 20


@dataclass(frozen=True)
class Output:
    folder: Folder
    staging: Folder
    base: Store | None  # the dataset to append to
    append: bool
    overwrite: bool

    def committed(self, recipe: str) -> Manifest | None:
        """The dataset in the folder, if a write of this recipe made it and was stopped before its clean-up ended."""
        if _unfinished_recipe(self.folder) == recipe:
            return _current(self.folder)
        self._refuse_to_replace()
        return None

    def commit(self, new: Manifest, recipe: str = "") -> None:
        """Publish a manifest whose files are in place. `recipe` stands for the input and the options."""
        self._refuse_to_replace()
        replaced = _listed(_current(self.folder))
        self.folder.write(RECEIPT, f"{new.digest} {recipe}".encode())
        self.folder.sync()
        self.folder.write(manifest.NAME, new.encode())
        self.clean_up(new, replaced)

    def clean_up(self, new: Manifest, replaced: Collection[str] = ()) -> None:
        """Delete what the commit replaced. The receipt goes last: until then, the write can be run again."""
        try:
            self.folder.sync()
            _sweep(self.folder, _listed(new), replaced)
            self.staging.remove_all()
            self.folder.remove(RECEIPT)
        except StorageError as error:
            raise StorageError(
                f"{error}. The new dataset is in place; run the same write again to finish cleaning up"
            ) from error
        with suppress(StorageError):  # with the receipt gone, a reported failure would get the write done twice
            self.folder.sync()

    def _refuse_to_replace(self) -> None:
        if not (self.append or self.overwrite) and self.folder.exists(manifest.NAME):
            raise _occupied(self.folder)


class OccupiedError(StorageError):
    """The folder holds a dataset, and the write may neither replace it nor add to it."""


class BusyError(StorageError):
    """Another writer holds the folder, or committed there first."""


@contextmanager
def open_output(
    path: PathLike, *, append: bool, overwrite: bool, resumable: bool, storage_options: StorageOptions = None
) -> Iterator[Output]:
    """Claim a folder. A failed write takes back all it made, but for staged parts that a second run can use."""
    if append and overwrite:
        raise UsageError("choose either append or overwrite, not both")
    folder = open_folder(path, storage_options)
    existed = folder.exists()
    if existed:
        _check(folder, append, overwrite)
    try:
        folder.make()
        with folder.lock(LOCK) as locked:
            if not locked:
                raise BusyError(f"{folder.label} is being written by another writer")
            _check(folder, append, overwrite)  # another writer may have finished since
            base = Store(folder) if append and folder.exists(manifest.NAME) else None
            if base:
                _require_whole(base)
            output = Output(folder, folder.scratch(STAGING), base, append, overwrite)
            _clear_leftovers(folder)
            before = set(folder.names())
            try:
                output.staging.make()
                folder.sync()  # it marks the shards that follow as those of an unfinished write
                yield output
            except BaseException as error:
                hopeless = isinstance(error, InputError | UsageError | OccupiedError)
                with suppress(ShardError):  # the first error is the one to report
                    _take_back(output, before, keep_staging=resumable and not hopeless)
                raise
    finally:
        if not existed:
            folder.remove_if_empty()


def _check(folder: Folder, append: bool, overwrite: bool) -> None:
    if not folder.is_folder():
        raise StorageError(f"{folder.label} exists and is not a folder: the last argument is the folder to write to")
    names = [name for name in folder.names() if not _LITTER.fullmatch(name)]
    if manifest.NAME in names:
        head = folder.read(manifest.NAME, 4096)
        if not manifest.is_ours(head) and not any(_is_data_file(folder, name) for name in names):
            raise StorageError(f"{folder.place(manifest.NAME)} exists and is not shardio's: write to another folder")
        # Whether this write is the unfinished one is known only once its input has been read.
        if not (append or overwrite or _unfinished_recipe(folder)):
            raise _occupied(folder)
    elif not overwrite and STAGING not in names and (others := [name for name in names if name != LOCK]):
        # Even shards are refused: without a manifest or a staging folder they are what is left of a dataset.
        raise StorageError(
            f"{folder.label} already exists and holds {listing(others, 3)}: choose an empty folder, or use "
            "--overwrite (overwrite=True from Python), which deletes only files that shardio wrote"
        )


def _require_whole(base: Store) -> None:
    """An append does not read the old shards, so their sizes are all that it can cheaply check."""
    for file in base.manifest.files():
        with base.expecting(file.name):
            if (size := base.folder.size(file.name)) != file.bytes:
                raise CorruptError(
                    f"{base.folder.place(file.name)} is damaged: it has {size:,} bytes, not {file.bytes:,}"
                )


def _listed(dataset: Manifest | None) -> set[str]:
    return {file.name for file in dataset.files()} if dataset else set()


def _occupied(folder: Folder) -> OccupiedError:
    return OccupiedError(
        f"{folder.label} already holds a dataset: use --overwrite to replace it or --append to add to it "
        "(overwrite=True or append=True from Python)"
    )


def _current(folder: Folder) -> Manifest | None:
    """None if there is no manifest, or none that can be read."""
    with suppress(ShardError):
        return Store(folder).manifest
    return None


def _unfinished_recipe(folder: Folder) -> str | None:
    """The recipe of the last write, if it was committed and its clean-up did not end."""
    if not folder.exists(RECEIPT) or not (current := _current(folder)):
        return None
    digest, _, recipe = folder.read(RECEIPT, 256).decode(errors="replace").partition(" ")
    return recipe if digest == current.digest else None


def _clear_leftovers(folder: Folder) -> None:
    """Free the space of what a killed writer left, before more is written."""
    if not folder.exists(STAGING):
        return
    folder.sync()  # its commit must be safe before the files that it replaced are deleted
    if not folder.exists(manifest.NAME):
        _sweep(folder, keep=set())
    elif current := _current(folder):
        _sweep(folder, keep=_listed(current))


def _take_back(output: Output, before: set[str], keep_staging: bool) -> None:
    folder, staging = output.folder, output.staging
    current = _current(folder)
    if folder.exists(RECEIPT):
        if current is None and folder.exists(manifest.NAME):
            return  # the failure may have followed the commit, and nothing tells which files are the new dataset's
        if not _unfinished_recipe(folder):
            folder.remove(RECEIPT)
    _sweep(folder, before | _listed(current))
    staging.scratch(SCRATCH).remove_all()
    if not (keep_staging and staging.exists() and staging.names()):
        staging.remove_all()


def _sweep(folder: Folder, keep: set[str], replaced: Collection[str] = ()) -> None:
    for name in folder.names():
        if name not in keep and (name in replaced or re.fullmatch(TEMPORARY, name) or _is_data_file(folder, name)):
            folder.remove(name)


def _is_data_file(folder: Folder, name: str) -> bool:
    """Whether a write made this file: then its name holds the hash of its content."""
    if not re.fullmatch(manifest.DATA_FILE, name):
        return False
    digest = hashlib.sha256()
    try:
        for offset in range(0, folder.size(name), _STEP):
            digest.update(folder.read_ranges(name, [(offset, _STEP)])[0])
    except StorageError:  # such as a folder of that name
        return False
    return f"-{digest.hexdigest()[:16]}." in name
