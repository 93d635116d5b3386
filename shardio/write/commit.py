"""Committing: what the protocols in commit_disk.py and commit_object_store.py share. docs/format.md describes both.

A write is identified by its write id, a hash of its input and options. A commit is unfinished until its clean-up has
ended, and until then its id stays in the folder. So a write that was stopped after its commit can be run again,
and is not done twice.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from shardio.errors import CorruptError, InputError, StorageError, UsageError, listing
from shardio.format import manifest
from shardio.format.manifest import COMMITS, LOCK, STAGING, File, Manifest
from shardio.read.store import Store
from shardio.storage.interface import Folder

APPEND_SUFFIX = "-append"  # The write id of an append ends with this.

# A file of this name and a write id says that an append was committed, but that its caller was never told so.
_UNACKNOWLEDGED_APPEND = ".shardio-untold-"
_IGNORED_NAMES = re.compile(r"(?i)\.DS_Store|\._.*|\.gitkeep|\.gitignore|Thumbs\.db|desktop\.ini")


class OccupiedError(StorageError):
    """The folder holds a dataset, and the write may neither replace it nor add to it."""


class BusyError(StorageError):
    """Another writer holds the folder, or committed there first."""


class Output(ABC):
    """The folder that one write goes to. The attributes are set by `claim`.

    Attributes:
        staging: The folder for staged parts, which a later run may reuse.
        work: The folder for this run's own scratch files.
        base: The dataset to append to.
        first_number: Added to the number in each new file's name.
        detects_rivals: Whether a competing writer is sure to be noticed.
    """

    staging: Folder
    work: Folder
    base: Store | None = None
    first_number = 0
    detects_rivals = True

    def __init__(self, folder: Folder, append: bool, overwrite: bool) -> None:
        self.folder = folder
        self.append = append
        self.overwrite = overwrite

    @abstractmethod
    def claim(self, resumable: bool) -> AbstractContextManager["Output"]:
        """Hold the folder during a write. A failure removes all that it made, but for staged parts if `resumable`."""

    @abstractmethod
    def earlier_staged_names(self) -> list[str]:
        """The names in `staging` that earlier runs left, and that no other writer can be using."""

    def finish_earlier_run(self, write_id: str) -> Manifest | None:
        """If a run of this write was stopped after its commit, clean up for it and return the dataset's manifest."""
        if (current := self._finish_if_last(write_id)) is not None:
            self._forget_unacknowledged(write_id)
            return current
        if self.base and self.folder.exists(_UNACKNOWLEDGED_APPEND + write_id):  # Other appends have followed it.
            self.commit(self.base.manifest, write_id)
            return self.base.manifest
        return None

    def commit(self, new: Manifest, write_id: str) -> None:
        """Publish a manifest whose files are in place, and clean up."""
        self._remember_unacknowledged()
        self._publish(new, write_id)
        self._forget_unacknowledged(write_id)

    @abstractmethod
    def _finish_if_last(self, write_id: str) -> Manifest | None:
        """Finish the last commit if it is unfinished and is of this write. If not, check that this write may commit."""

    @abstractmethod
    def _unfinished_write_id(self) -> str | None:
        """The write id of the last commit, if that is still unfinished."""

    @abstractmethod
    def _publish(self, new: Manifest, write_id: str) -> None:
        """The protocol's own commit, with its clean-up."""

    @abstractmethod
    def _is_data_file(self, name: str) -> bool:
        """Whether a write made this file, as its name and content show."""

    def _require_usable(self, has_unfinished_commit: bool) -> None:
        """Refuse an existing folder whose content this write may not touch."""
        folder = self.folder
        if not folder.is_folder():
            raise StorageError(
                f"{folder.label} exists and is not a folder: the last argument is the folder to write to"
            )
        names = [name for name in folder.names() if not _IGNORED_NAMES.fullmatch(name)]
        others = [name for name in names if name not in (LOCK, COMMITS)]
        if manifest.NAME in names:
            if not manifest.is_ours(folder.read(manifest.NAME, 4096)) and not any(map(self._is_data_file, names)):
                place = folder.place(manifest.NAME)
                raise StorageError(f"{place} exists and is not shardio's: write to another folder")
            if not has_unfinished_commit:  # Whether that commit is this write's is known only after reading the input.
                self._require_append_or_overwrite()
        elif others and not self.overwrite and STAGING not in names:
            # Even shards are refused: without a manifest or a staging folder, they are what is left of a dataset.
            raise StorageError(
                f"{folder.label} already exists and holds {listing(others, 3)}: choose an empty folder, or use "
                "--overwrite (overwrite=True from Python), which deletes only files that shardio wrote"
            )

    def _require_append_or_overwrite(self) -> None:
        if not (self.append or self.overwrite):
            raise OccupiedError(
                f"{self.folder.label} already holds a dataset: use --overwrite to replace it or --append to add to it "
                "(overwrite=True or append=True from Python)"
            )

    def _open_base(self) -> Store:
        """Open the dataset to append to. Its shards will not be read, so only their sizes are checked."""
        base = Store(self.folder, cache=False)

        def check_size(file: File) -> None:
            with base.expecting(file.name):
                size = self.folder.size(file.name)
            if size != file.bytes:
                place = self.folder.place(file.name)
                raise CorruptError(f"{place} is damaged: it has {size:,} bytes, not {file.bytes:,}")

        list(self.folder.map(check_size, base.manifest.files()))
        return base

    def _remember_unacknowledged(self) -> None:
        """Keep the id of an unfinished append, which this commit would erase, so that its rerun adds nothing."""
        if self.base is None:  # What such appends added is being replaced.
            for name in self.folder.names():
                if re.fullmatch(re.escape(_UNACKNOWLEDGED_APPEND) + "[0-9a-f]{64}" + APPEND_SUFFIX, name):
                    self.folder.remove(name)
        elif (write_id := self._unfinished_write_id()) and write_id.endswith(APPEND_SUFFIX):
            self.folder.write(_UNACKNOWLEDGED_APPEND + write_id, b"")
            if not self._unfinished_write_id():  # Its writer was only slow, and may have looked for this file already.
                self.folder.remove(_UNACKNOWLEDGED_APPEND + write_id)

    def _forget_unacknowledged(self, write_id: str) -> None:
        with suppress(StorageError):  # If a failure were reported now, the user would do the write twice.
            if self.append and self.folder.exists(_UNACKNOWLEDGED_APPEND + write_id):
                self.folder.remove(_UNACKNOWLEDGED_APPEND + write_id)


def file_names(dataset: Manifest | None) -> set[str]:
    """The names of a dataset's data files."""
    return {file.name for file in dataset.files()} if dataset else set()


def would_fail_again(error: BaseException) -> bool:
    """Whether the same write would end in the same error, so that its staged parts are of no use."""
    return isinstance(error, InputError | UsageError | OccupiedError)


@contextmanager
def cleaning_up() -> Iterator[None]:
    """Add to a failure after the commit that the dataset is safe."""
    try:
        yield
    except StorageError as error:
        raise StorageError(
            f"{error}. The new dataset is in place; run the same write again to finish cleaning up"
        ) from error
