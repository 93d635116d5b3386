"""A stand-in for a lock, in an object store or on a disk without locks: a file that its holder keeps rewriting.

A holder that stalls for longer than `SILENCE` loses its lease, and must ask whether it has before it does any harm.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardio.errors import StorageError
from shardio.storage.interface import Folder, HeldLock, MissingError

BEAT = 1.0  # The seconds between two writes of the holder.
SILENCE = 30.0  # The seconds without a write after which the holder is taken for dead.


@contextmanager
def lease(folder: Folder, name: str) -> Iterator[HeldLock | None]:
    """Try to take the lease, and yield it, or None if another process has it."""
    held = _Lease(folder, name)
    if not held.take():
        yield None
        return
    is_done = threading.Event()

    def keep_renewing() -> None:
        while not is_done.wait(BEAT):
            with suppress(StorageError):
                if held.is_lost():
                    return
                held.renew()

    thread = threading.Thread(target=keep_renewing, daemon=True)
    thread.start()
    try:
        yield held
    finally:
        is_done.set()
        thread.join()
        with suppress(StorageError):
            if not held.is_lost():
                folder.remove(name)


class _Lease(HeldLock):
    """The file holds its owner's random id, and then random bytes that change with each renewal."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._name = name
        self._owner = secrets.token_bytes(8)

    def take(self) -> bool:
        """Create the file, or else watch it until its holder either shows life or has been silent for too long."""
        folder, name = self._folder, self._name
        try:
            if folder.write_new(name, self._owner):
                return True
        except StorageError:  # The store has no create-if-absent, or it has a fault that the next write will report.
            return True
        with suppress(MissingError):
            first_seen = folder.read(name)
            deadline = time.monotonic() + SILENCE
            while folder.read(name) == first_seen:
                if time.monotonic() < deadline:
                    time.sleep(BEAT / 2)
                    continue
                if not first_seen:  # The file of a real lock is empty, and its holder never renews it.
                    raise StorageError(
                        f"{folder.place(name)} was made on a machine that has file locks, and this one has none, so it "
                        "cannot tell whether that writer is still at work: delete the file if it is not"
                    )
                self.renew()
                time.sleep(BEAT)  # Of all who saw the same silence, the last to write wins.
                return not self.is_lost()
        return False

    def renew(self) -> None:
        self._folder.write(self._name, self._owner + secrets.token_bytes(8))

    def is_lost(self) -> bool:
        try:
            return not self._folder.read(self._name).startswith(self._owner)
        except MissingError:
            return True
