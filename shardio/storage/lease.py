"""A stand-in for a lock, in an object store or on a disk without locks: a file that its holder keeps rewriting.

Two processes may hold a lease at once, if one of them stalls for longer than `SILENCE`.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardio.errors import StorageError
from shardio.storage.interface import Folder, MissingError

BEAT = 1.0  # The seconds between two writes of the holder.
SILENCE = 30.0  # The seconds without a write after which the holder is taken for dead.


@contextmanager
def lease(folder: Folder, name: str) -> Iterator[bool]:
    """Try to take the lease, and yield whether that succeeded."""
    if not _take(folder, name):
        yield False
        return
    is_done = threading.Event()

    def keep_renewing() -> None:
        while not is_done.wait(BEAT):
            with suppress(StorageError):
                folder.write(name, secrets.token_bytes(8))

    thread = threading.Thread(target=keep_renewing, daemon=True)
    thread.start()
    try:
        yield True
    finally:
        is_done.set()
        thread.join()
        with suppress(StorageError):
            folder.remove(name)


def _take(folder: Folder, name: str) -> bool:
    """Create the file, or else watch it until its holder either shows life or has been silent for too long."""
    token = secrets.token_bytes(8)
    try:
        if folder.write_new(name, token):
            return True
    except StorageError:  # The store has no create-if-absent, or it has a fault that the next write will report.
        return True
    with suppress(MissingError):
        first_seen = folder.read(name)
        deadline = time.monotonic() + SILENCE
        while folder.read(name) == first_seen:
            if time.monotonic() > deadline:
                folder.write(name, token)
                time.sleep(BEAT)  # Of all who saw the same silence, the last to write wins.
                return folder.read(name) == token
            time.sleep(BEAT / 2)
    return False
