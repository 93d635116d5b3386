"""What the writers of an object store tell each other: numbered commits, and who is at work. Readers never look."""

import hashlib
import re
import secrets
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from shardio.errors import CorruptError, InputError, StorageError
from shardio.format import manifest
from shardio.format.manifest import COMMITS, Manifest
from shardio.storage.folder import ExistsError, Folder, MissingError
from shardio.storage.threads import each
from shardio.write.target import is_data_file, listed

_ENTRY = re.compile(r"([0-9]+)(?:-[0-9a-f]{16})?\.(commit|writer|sweeper)")
_LONGEST_SWEEP = 24 * 3600  # seconds after which a sweeper is taken for dead
_MOST_TRIES = 10
_FINISHED = "finished"


class Commit(NamedTuple):
    writer: str
    recipe: str  # until the clean-up has ended
    replaces: str  # the fingerprint of manifest.json before
    manifest: bytes

    @property
    def is_finished(self) -> bool:
        return self.recipe == _FINISHED

    def encode(self) -> bytes:
        return f"{self.writer} {self.recipe} {self.replaces}\n".encode() + self.manifest


class Look(NamedTuple):
    latest: int  # 0 before the first commit
    writers: dict[str, int]  # the mark of each, and the number of the commit that it is after
    sweepers: dict[str, int]  # the mark of each, and when it began

    def has_rivals(self) -> bool:
        """Whether a writer may yet commit."""
        return any(number > self.latest for number in self.writers.values())

    def is_swept(self) -> bool:
        """Whether files may be about to be deleted."""
        return any(began > time.time() - _LONGEST_SWEEP for began in self.sweepers.values())


class Ledger:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.entries = folder, folder.scratch(COMMITS)
        self.enforced = True  # whether the store refuses to create a file that is there

    def look(self) -> Look:
        found: dict[str, dict[str, int]] = {"commit": {}, "writer": {}, "sweeper": {}}
        for match in filter(None, map(_ENTRY.fullmatch, self.entries.names())):
            found[match[2]][match[0]] = int(match[1])
        return Look(max(found["commit"].values(), default=0), found["writer"], found["sweeper"])

    def announce(self, mark: str) -> None:
        """Leave a writer's mark. Doing so twice tells whether the store enforces create-if-absent."""
        self.entries.make()
        try:
            self.entries.write_new(mark, b"first")
            self.enforced = not self.entries.write_new(mark, b"second")
        except StorageError as error:
            if not _is_unsupported(error):
                raise
            self.enforced = False
            self.entries.write(mark, b"")

    def commit(self, number: int) -> Commit | None:
        head, _, rest = ((number and _read(self.entries, _name(number))) or b"").partition(b"\n")
        words = head.decode(errors="replace").split(" ")
        return Commit(words[0], words[1], words[2], rest) if len(words) == 3 and files_of(rest) else None

    def propose(self, number: int, commit: Commit) -> bool:
        """Try to make the commit of this number. Commits are never deleted, so no number can be won twice."""
        if not self.enforced:
            self.entries.write(_name(number), commit.encode())
        elif self.entries.write_new(_name(number), commit.encode()):
            return True
        found = self.commit(number)  # it may be ours, sent twice because an answer was lost
        return found is not None and found.writer == commit.writer

    def finish(self, number: int, commit: Commit) -> None:
        self.entries.write(_name(number), commit._replace(recipe=_FINISHED).encode())

    def published(self) -> bytes | None:
        return _read(self.folder, manifest.NAME)

    def publish(self) -> None:
        """Make manifest.json that of the latest commit. Any writer may, and a slow one must not undo a later one."""
        for _ in range(_MOST_TRIES):
            version = self.folder.version(manifest.NAME)
            commit = self.commit(self.look().latest)
            if commit is None or self.published() == commit.manifest:
                return
            self._replace_manifest(commit.manifest, version)
        raise StorageError(f"{self.folder.place(manifest.NAME)} does not keep what is written to it")

    def sweep(self, keep: Collection[str], replaced: Collection[str] = ()) -> None:
        """Delete the data files that the dataset does not have, unless a writer at work may have sent them.

        Writers of the same content send files of the same name. So each side leaves its mark and then looks for the
        other's: either the sweeper sees the writer and stops, or the writer sees the sweeper and takes other names.
        """
        names = [name for name in self.folder.names() if name not in keep and re.fullmatch(manifest.DATA_FILE, name)]
        if not names:
            return
        self.entries.write(mark := f"{int(time.time())}-{secrets.token_hex(8)}.sweeper", b"")
        if not self.look().has_rivals():
            commit = self.commit(self.look().latest)  # a listing is not of one moment: the first may have missed it
            needed = files_of(self.published()) | files_of(commit and commit.manifest)

            def remove(name: str) -> None:
                if name in replaced or is_data_file(self.folder, name):
                    self.folder.remove(name)

            each(remove, set(names) - needed)
        self.entries.remove(mark)  # not after a failure, when a request may still be on its way

    def _replace_manifest(self, data: bytes, version: str | None) -> None:
        """Only if it is still that version, where the store can see to that."""
        try:
            if version is None:
                self.folder.write_new(manifest.NAME, data)
            else:
                self.folder.replace(manifest.NAME, data, version)
        except (ExistsError, MissingError):
            pass
        except StorageError as error:
            if not _is_unsupported(error):
                raise
            self.folder.write(manifest.NAME, data)


def fingerprint(data: bytes | None) -> str:
    return "none" if data is None else hashlib.sha256(data).hexdigest()


def files_of(data: bytes | None) -> set[str]:
    """What a manifest names. Nothing, if it is damaged."""
    with suppress(CorruptError, InputError):
        return listed(Manifest.decode(data or b"", manifest.NAME))
    return set()


def _name(number: int) -> str:
    return f"{number:08}.commit"


def _read(folder: Folder, name: str) -> bytes | None:
    with suppress(MissingError):
        return folder.read(name, manifest.MAX_BYTES + 1024)
    return None


def _is_unsupported(error: StorageError) -> bool:
    return "HTTP 501" in str(error)
