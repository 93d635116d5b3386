"""The commit protocol for an object store, which has neither locks nor renames.

Commits are numbered files. Every writer aims at the next number, and the one that creates that file has committed.
Any writer then copies the manifest from the latest commit to manifest.json, which is all that readers look at.
"""

import hashlib
import re
import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from shardio.errors import CorruptError, InputError, ShardError, StorageError
from shardio.format import manifest
from shardio.format.manifest import COMMITS, STAGING, Manifest
from shardio.storage.interface import Folder, MissingError, UnsupportedError
from shardio.write.commit import BusyError, Output, cleaning_up, file_names, would_fail_again

_LOG_ENTRY = re.compile(r"([0-9]+)(?:-[0-9a-f]{16})?\.(commit|writer|sweeper)")
_FINISHED = "finished"
_MAX_SWEEP_SECONDS = 24 * 3600  # A sweeper that began longer ago is taken for dead.
_MAX_PUBLISH_ATTEMPTS = 10
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class Commit(NamedTuple):
    """The content of a commit's file.

    Attributes:
        writer: The random id of its writer.
        write_id: The hash that identifies the write, or "finished" after the clean-up.
        replaces: The `_fingerprint` of manifest.json before the commit.
        manifest: The new manifest.json.
    """

    writer: str
    write_id: str
    replaces: str
    manifest: bytes


class LogListing(NamedTuple):
    """One listing of the commit log.

    Attributes:
        latest: The number of the last commit, or 0 before the first.
        writers: The marker file of each writer, with the number that it aims at.
        sweepers: The marker file of each writer that is deleting data files, with the time when it began.
    """

    latest: int
    writers: dict[str, int]
    sweepers: dict[str, int]

    def has_rivals(self) -> bool:
        """Whether some writer may yet commit."""
        return any(number > self.latest for number in self.writers.values())

    def has_sweepers(self) -> bool:
        """Whether data files may be about to be deleted."""
        return any(began > time.time() - _MAX_SWEEP_SECONDS for began in self.sweepers.values())


class CommitLog:
    """The subfolder through which a dataset's writers agree. Commits are never deleted, so no number is won twice."""

    def __init__(self, dataset: Folder) -> None:
        self.folder = dataset.scratch(COMMITS)
        self.is_exclusive = True  # Whether the store refuses to create a file that exists.

    def listing(self) -> LogListing:
        found: dict[str, dict[str, int]] = {"commit": {}, "writer": {}, "sweeper": {}}
        for name in self.folder.names():
            if match := _LOG_ENTRY.fullmatch(name):
                number, kind = match.groups()
                found[kind][name] = int(number)
        return LogListing(max(found["commit"].values(), default=0), found["writer"], found["sweeper"])

    def announce(self, marker: str) -> None:
        """Create a writer's marker. Doing that twice shows whether the store enforces create-if-absent."""
        self.folder.make()
        try:
            self.folder.write_new(marker, b"first")
            self.is_exclusive = not self.folder.write_new(marker, b"second")
        except UnsupportedError:
            self.is_exclusive = False
            self.folder.write(marker, b"")

    def read(self, number: int) -> Commit | None:
        """The commit of this number, or None if it is absent or damaged."""
        data = _read_if_present(self.folder, f"{number:08}.commit") if number else None
        line, _, content = (data or b"").partition(b"\n")
        words = line.decode(errors="replace").split(" ")
        if len(words) != 3 or not _files_of(content):
            return None
        writer, write_id, replaces = words
        return Commit(writer, write_id, replaces, content)

    def write(self, number: int, commit: Commit, *, if_absent: bool) -> bool:
        """Write the commit of this number, and return whether it was written."""
        name = f"{number:08}.commit"
        data = f"{commit.writer} {commit.write_id} {commit.replaces}\n".encode() + commit.manifest
        if if_absent:
            return self.folder.write_new(name, data)
        self.folder.write(name, data)
        return True

    def propose(self, number: int, commit: Commit) -> bool:
        """Try to make the commit of this number, and return whether this writer has won it."""
        if self.write(number, commit, if_absent=self.is_exclusive) and self.is_exclusive:
            return True
        found = self.read(number)  # It may be this writer's own, sent twice because an answer was lost.
        return found is not None and found.writer == commit.writer

    def remove(self, names: Collection[str]) -> None:
        list(self.folder.map(self.folder.remove, names))


class ObjectStoreOutput(Output):
    """An output in a folder that offers conditional writes instead of a lock."""

    def __init__(self, folder: Folder, append: bool, overwrite: bool) -> None:
        super().__init__(folder, append, overwrite)
        self._log = CommitLog(folder)
        self._writer = secrets.token_hex(8)
        self._number = self._log.listing().latest + 1  # This writer aims at the commit of this number.
        self._marker = f"{self._number:08}-{self._writer}.writer"
        # These are manifest.json as this writer found it, and the commit of that, if it is unfinished.
        self._found, self._unfinished = self._catch_up()
        self._may_be_committed = False

    @contextmanager
    def claim(self, resumable: bool) -> Iterator[Output]:
        if self.folder.exists():
            self._require_usable(self._unfinished is not None)
        names_before = set(self.folder.names())
        # Rivals share the staged parts, which are named by their input. The winner of the number deletes them.
        self.staging = self.folder.scratch(STAGING).scratch(f"{self._number:08}")
        self.work = self.staging.scratch(f"work-{self._writer}")
        try:
            self._log.announce(self._marker)
            listing = self._log.listing()
            if listing.latest >= self._number:
                raise self._lost_race()
            self.detects_rivals = self._log.is_exclusive
            if listing.has_sweepers():  # Take file names that no sweeper can have listed. See `_sweep`.
                self.first_number = (1 + secrets.randbelow(10**12)) * 10**7
            self.work.make()
            if self.append and self._found is not None:
                self.base = self._open_base()
            yield self
        except BaseException as error:
            if self._may_be_committed:
                raise
            has_lost = False
            with suppress(ShardError):  # The first error is the one to report.
                # The winner deletes the staging folder, which a loser may notice through many kinds of error.
                has_lost = isinstance(error, ShardError) and not would_fail_again(error) and self._has_lost()
                self._leave(names_before, keep_staging=resumable and not would_fail_again(error))
            if has_lost and not isinstance(error, BusyError):
                raise self._lost_race() from None
            raise

    def earlier_staged_names(self) -> list[str]:
        return []  # Any of them may be a rival's.

    def _finish_if_last(self, write_id: str) -> Manifest | None:
        if self._unfinished and self._unfinished.write_id == write_id:
            self._clean_up(self._number - 1, self._unfinished)
            return Manifest.decode(self._unfinished.manifest, self.folder.place(manifest.NAME))
        if self._found is not None:
            self._require_append_or_overwrite()
        if self._has_lost():
            raise self._lost_race()
        return None

    def _unfinished_write_id(self) -> str | None:
        commit = self._log.read(self._number - 1) if self._unfinished else None
        return commit.write_id if commit and commit.write_id != _FINISHED else None

    def _publish(self, new: Manifest, write_id: str) -> None:
        if missing := file_names(new) - set(self.folder.names()):
            raise StorageError(f"{self.folder.place(min(missing))} was deleted during the write: run it again")
        if self._has_lost():
            raise self._lost_race()
        commit = Commit(self._writer, write_id, _fingerprint(self._found), new.encode())
        self._may_be_committed = True  # A request that fails may still have arrived.
        try:
            self._may_be_committed = self._log.propose(self._number, commit)
            if self._may_be_committed:
                self._publish_latest()
        except StorageError as error:
            raise StorageError(
                f"{error}. The write may be committed; run it again, which finishes it and adds nothing twice"
            ) from error
        if not self._may_be_committed:
            raise self._lost_race()
        self._clean_up(self._number, commit)

    def _is_data_file(self, name: str) -> bool:
        """Only the first bytes are downloaded. They begin a frame, unless they are the whole file."""
        if not re.fullmatch(manifest.DATA_FILE, name):
            return False
        try:
            head = self.folder.read(name, len(_ZSTD_MAGIC))
        except StorageError:  # It may be a folder of that name.
            return False
        return head == _ZSTD_MAGIC or f"-{hashlib.sha256(head).hexdigest()[:16]}." in name

    def _published(self) -> bytes | None:
        return _read_if_present(self.folder, manifest.NAME)

    def _catch_up(self) -> tuple[bytes | None, Commit | None]:
        """Publish the last commit if its writer has not. Returns manifest.json, and its commit if unfinished."""
        commit, found = self._log.read(self._number - 1), self._published()
        if commit is None or commit.write_id == _FINISHED:
            return found, None
        # Any other manifest.json was copied here by the user, and takes precedence over the commit.
        if _fingerprint(found) == commit.replaces and _files_of(commit.manifest) <= set(self.folder.names()):
            self._publish_latest()
            found = self._published()
        return found, commit if found == commit.manifest else None

    def _publish_latest(self) -> None:
        """Make manifest.json that of the latest commit. The write is conditional, so a slow one cannot undo a later."""
        for _ in range(_MAX_PUBLISH_ATTEMPTS):
            version = self.folder.version(manifest.NAME)
            commit = self._log.read(self._log.listing().latest)
            if commit is None or self._published() == commit.manifest:
                return
            if version is not None:
                self.folder.replace(manifest.NAME, commit.manifest, version)
                continue
            try:
                self.folder.write_new(manifest.NAME, commit.manifest)
            except UnsupportedError:
                self.folder.write(manifest.NAME, commit.manifest)
        raise StorageError(f"{self.folder.place(manifest.NAME)} does not keep what is written to it")

    def _has_lost(self) -> bool:
        return self._log.listing().latest >= self._number or self._published() != self._found

    def _lost_race(self) -> BusyError:
        return BusyError(
            f"{self.folder.label} was changed by another writer meanwhile, so this write was not committed: "
            "run it again if it is still wanted"
        )

    def _clean_up(self, number: int, commit: Commit) -> None:
        self._may_be_committed = True
        with cleaning_up():
            self._leave(_files_of(commit.manifest), keep_staging=False)
        # This request may arrive even if it fails, and then a reported failure would get the write done twice.
        with suppress(StorageError):
            self._log.write(number, commit._replace(write_id=_FINISHED), if_absent=False)

    def _leave(self, keep: set[str], keep_staging: bool) -> None:
        """Delete what no writer needs any more. The staging folder goes last, since it explains any other leftovers."""
        self._log.remove([self._marker])
        self._sweep(keep)
        listing = self._log.listing()
        self._log.remove([marker for marker, number in listing.writers.items() if number <= listing.latest])
        if not listing.has_sweepers():
            self._log.remove(listing.sweepers)
        (self.work if keep_staging or listing.has_rivals() else self.staging).remove_all()
        all_staging = self.folder.scratch(STAGING)
        for name in all_staging.names():
            if name.isdecimal() and int(name) <= listing.latest:
                all_staging.scratch(name).remove_all()

    def _sweep(self, keep: set[str]) -> None:
        """Delete the data files that the dataset does not have, unless a writer at work may have sent them.

        Writers of the same content send files of the same name. So each side creates its marker and then looks for the
        other's: either the sweeper sees the writer and stops, or the writer sees the sweeper and takes other names.
        """
        names = {name for name in self.folder.names() if re.fullmatch(manifest.DATA_FILE, name)} - keep
        if not names:
            return
        marker = f"{int(time.time())}-{secrets.token_hex(8)}.sweeper"
        self._log.folder.write(marker, b"")
        if not self._log.listing().has_rivals():
            # A listing is not atomic, so the one above may have missed the latest commit.
            latest = self._log.read(self._log.listing().latest)
            needed = _files_of(self._published()) | _files_of(latest.manifest if latest else None)
            replaced = _files_of(self._found)

            def remove(name: str) -> None:
                if name in replaced or self._is_data_file(name):
                    self.folder.remove(name)

            list(self.folder.map(remove, names - needed))
        self._log.remove([marker])  # After a failure the marker stays, since a request may still be on its way.


def _fingerprint(data: bytes | None) -> str:
    return "none" if data is None else hashlib.sha256(data).hexdigest()


def _files_of(data: bytes | None) -> set[str]:
    """The data files that the bytes of a manifest name. There are none if it is absent or damaged."""
    with suppress(CorruptError, InputError):
        return file_names(Manifest.decode(data or b"", manifest.NAME))
    return set()


def _read_if_present(folder: Folder, name: str) -> bytes | None:
    with suppress(MissingError):
        return folder.read(name, manifest.MAX_BYTES + 1024)
    return None
