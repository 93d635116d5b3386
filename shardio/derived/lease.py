"""In place of a lock in an object store: a file that its holder keeps changing.

It only saves work. Two may hold it, as when one stalls, and then the commit lets one of them win.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardio.errors import StorageError
from shardio.storage.folder import Folder, MissingError

BEAT, SILENCE = 1.0, 30.0  # seconds between changes, and without one before the holder is taken for dead


@contextmanager
def lease(folder: Folder, name: str) -> Iterator[bool]:
    """Try for the lease, for a while. Yields whether it was had."""
    if not _take(folder, name):
        yield False
        return
    done = threading.Event()

    def beat() -> None:
        while not done.wait(BEAT):
            with suppress(StorageError):
                folder.write(name, secrets.token_bytes(8))

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield True
    finally:
        done.set()
        thread.join()
        with suppress(StorageError):
            folder.remove(name)


def _take(folder: Folder, name: str) -> bool:
    token = secrets.token_bytes(8)
    try:
        if folder.write_new(name, token):
            return True
    except StorageError:  # the store has no create-if-absent, or a fault that the write will report
        return True
    with suppress(MissingError):
        seen, deadline = folder.read(name), time.monotonic() + SILENCE
        while folder.read(name) == seen:
            if time.monotonic() > deadline:
                folder.write(name, token)
                time.sleep(BEAT)  # of those that saw the same silence, the last to write goes on
                return folder.read(name) == token
            time.sleep(BEAT / 2)
    return False
