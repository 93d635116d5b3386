"""The commit protocol for a disk: the writer holds a lock, and renaming the manifest into place is the commit.

Just before that, it writes a receipt with the new manifest's digest and its write id. Deleting the receipt is the last
step of the clean-up.
"""

import os
import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from shardio.errors import ShardError, StorageError
from shardio.format import manifest
from shardio.format.manifest import LOCK, RECEIPT, STAGING, Manifest
from shardio.read.files import read_manifest
from shardio.storage.local import TEMPORARY
from shardio.write.commit import BusyError, Output, cleaning_up, file_names, would_fail_again


class DiskOutput(Output):
    """An output on a disk, which the writer holds with a lock, or with a lease if the disk has no locks."""

    @contextmanager
    def claim(self, resumable: bool) -> Iterator[Output]:
        folder = self.folder
        self.staging = folder.scratch(STAGING)
        self._work_root = self.staging.scratch("work")
        # A writer that has lost its lease may go on for a while, and must not write into the next one's files.
        self.work = self._work_root.scratch(secrets.token_hex(8))
        existed = folder.exists()
        if existed:
            self._require_usable(bool(self._unfinished_write_id()))
        try:
            folder.make()
            with folder.lock(LOCK) as lock:
                if lock is None:
                    raise BusyError(f"{folder.label} is being written by another writer")
                self._lock, self._is_committed = lock, False
                self._require_usable(bool(self._unfinished_write_id()))  # Another writer may have finished meanwhile.
                if self.append and folder.exists(manifest.NAME):
                    self.base = self._open_base()
                self._remove_leftovers()
                names_before = set(folder.names())
                try:
                    self.work.make()
                    folder.sync()  # The staging folder marks the shards that follow as those of an unfinished write.
                    yield self
                except BaseException as error:
                    if isinstance(error, ShardError) and not self._is_committed:
                        self._require_lock()  # The error may only be the result of another writer's clean-up.
                    with suppress(ShardError):  # The first error is the one to report.
                        self._roll_back(names_before, keep_staging=resumable and not would_fail_again(error))
                    raise
        finally:
            if not existed:
                folder.remove_if_empty()

    def earlier_staged_names(self) -> list[str]:
        return self.staging.names()

    def _finish_if_last(self, write_id: str) -> Manifest | None:
        if self._unfinished_write_id() == write_id and (current := self._current()):
            self._clean_up(current)
            return current
        if self.folder.exists(manifest.NAME):
            self._require_append_or_overwrite()
        return None

    def _unfinished_write_id(self) -> str | None:
        if not self.folder.exists(RECEIPT) or not (current := self._current()):
            return None
        digest, _, write_id = self.folder.read(RECEIPT, 256).decode(errors="replace").partition(" ")
        return write_id if digest == current.digest else None

    def _publish(self, new: Manifest, write_id: str) -> None:
        if self.folder.exists(manifest.NAME):
            self._require_append_or_overwrite()
        replaced = file_names(self._current())
        self._require_lock()
        self.folder.write(RECEIPT, f"{new.digest} {write_id}".encode())
        self.folder.sync()
        self._require_lock()
        self.folder.write(manifest.NAME, new.encode())
        self._clean_up(new, replaced)

    def _require_lock(self) -> None:
        if self._lock.is_lost():
            raise BusyError(f"{self.folder.label} was taken over by another writer while this one was stalled")

    def _is_data_file(self, name: str) -> bool:
        if not re.fullmatch(manifest.DATA_FILE, name):
            return False
        try:
            return f"-{self.folder.sha256(name, self.folder.size(name))[:16]}." in name
        except StorageError:  # It may be a folder of that name.
            return False

    def _current(self) -> Manifest | None:
        """The folder's manifest, or None if there is none that can be read."""
        with suppress(ShardError):
            return read_manifest(self.folder)
        return None

    def _clean_up(self, new: Manifest, replaced: Collection[str] = ()) -> None:
        self._is_committed = True
        with cleaning_up():
            self.folder.sync()
            self._sweep(file_names(new), replaced)
            self.staging.remove_all()
            self.folder.remove(RECEIPT)
        with suppress(StorageError):  # With the receipt gone, a reported failure would get the write done twice.
            self.folder.sync()

    def _remove_leftovers(self) -> None:
        """Free the space of what a killed writer left, except its staged parts, before more is written."""
        if not self.folder.exists(STAGING):
            return
        self.folder.sync()  # Its commit must be safe before the files that it replaced are deleted.
        if not self.folder.exists(manifest.NAME):
            self._sweep(keep=set())
        elif current := self._current():
            self._sweep(keep=file_names(current))
        if os.path.islink(self.staging.path):  # Deleting scratch files must never reach outside the folder.
            self.staging.remove_all()
        self._work_root.remove_all()

    def _roll_back(self, names_before: set[str], keep_staging: bool) -> None:
        """Delete what a failed write made, unless it has become part of the dataset."""
        self._require_lock()
        current = self._current()
        if self.folder.exists(RECEIPT):
            if current is None and self.folder.exists(manifest.NAME):
                return  # The failure may have followed the commit, and nothing tells which files are the dataset's.
            if not self._unfinished_write_id():
                self.folder.remove(RECEIPT)
        self._sweep(names_before | file_names(current))
        self._work_root.remove_all()
        if not (keep_staging and self.staging.exists() and self.staging.names()):
            self.staging.remove_all()

    def _sweep(self, keep: set[str], replaced: Collection[str] = ()) -> None:
        """Delete all files that writes have made, except those to `keep`. The `replaced` ones need no check."""
        names = self.folder.names()
        self._require_lock()  # If it is still held now, none of these files is a later writer's.
        for name in names:
            if name not in keep and (name in replaced or re.fullmatch(TEMPORARY, name) or self._is_data_file(name)):
                self.folder.remove(name)
