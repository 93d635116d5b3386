"""A small value that a process shares with its DataLoader workers.

A plain attribute would fail in both directions: what the main process sets never reaches a persistent worker, and what
a fresh worker counts ends with it. multiprocessing's own locks do not serve either, because they are tied to one start
method and stay locked when a worker is killed.

A value is an ordinary object until its process starts a child. From then on it lives in a nameless file, which all the
values of the process have in common, so a program without workers needs no file, and any other needs one.
"""

import copy
import fcntl
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import context, reduction
from typing import Any, Generic, TypeVar

from torch.utils.data import get_worker_info

from shardio.errors import StorageError

T = TypeVar("T")

_SLOT_BYTES = 1 << 16  # Each value has this much room in the file. Only the part that it uses takes up memory.


class _SharedFile:
    """A nameless file with a slot for each value. It is closed when the last of its values is gone."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.creator = os.getpid()
        self.slots_used = 0
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def create(cls) -> "_SharedFile":
        if hasattr(os, "memfd_create"):
            return cls(os.memfd_create("shardio"))
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_file, (reduction.DupFd(self.descriptor),)

    def read(self, slot: int) -> Any:
        return pickle.loads(os.pread(self.descriptor, _SLOT_BYTES, slot * _SLOT_BYTES))

    def write(self, slot: int, value: Any) -> None:
        data = pickle.dumps(value)
        if len(data) > _SLOT_BYTES or os.pwrite(self.descriptor, data, slot * _SLOT_BYTES) < len(data):
            raise OSError("there is no room for it")

    @contextmanager
    def locked(self, slot: int) -> Iterator[None]:
        """Exclude other processes, but not other threads. The lock ends with the process that holds it."""
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX, 1, slot)
        try:
            yield
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, slot)


def _receive_file(handle: Any) -> _SharedFile:
    file = _SharedFile(handle.detach())
    file.creator = 0
    return file


class SharedValue(Generic[T]):
    """A value that the DataLoader workers of this process can read and update too.

    Any other child process, such as a rank, gets an independent copy, and so does any other pickle.
    """

    def __init__(self, value: T) -> None:
        self._value = value  # Once there is a file, this is the value that the next child begins with.
        self._file: _SharedFile | None = None
        self._slot = 0
        self._owner = os.getpid()
        self._child_number = 0  # In a child, this says which of its parent's children it is.
        with _lock:
            _values.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        spawning = context.get_spawning_popen()
        if spawning is None:
            return SharedValue, (self.read(),)
        with _lock:
            if spawning not in _spawned:
                _spawned[spawning] = _next_child_number()
            self._prepare_child(_spawned[spawning])
            return SharedValue, (self._value,), dict(vars(self))

    def worker_group(self) -> int | None:
        """In a worker, return a number that only the workers of the same DataLoader iterator have too.

        A DataLoader starts its workers one after another, so each can work out which child the first one is.
        """
        worker = get_worker_info()
        return self._child_number - worker.id if worker and self._is_in_worker() else None

    def read(self) -> T:
        """Return a copy of the value."""
        with _lock:
            file = self._current_file()
            if file is None:
                return copy.deepcopy(self._value)
            with file.locked(self._slot):
                value: T = file.read(self._slot)
                return value

    @contextmanager
    def update(self) -> Iterator[T]:
        """Yield the value to be changed in place, while no other thread or worker can use it."""
        with _lock:
            file = self._current_file()
            if file is None:
                yield self._value
                return
            with file.locked(self._slot):
                value: T = file.read(self._slot)
                yield value
                file.write(self._slot, value)

    def _is_in_worker(self) -> bool:
        return self._owner != os.getpid() and get_worker_info() is not None

    def _current_file(self) -> _SharedFile | None:
        if self._is_in_worker():
            if self._file is None:
                raise StorageError(
                    "cannot share the epoch with DataLoader workers: the main process could not make a temporary file. "
                    "Raise its limit on open files (ulimit -n), free some memory or disk space, or use num_workers=0"
                )
        elif self._owner != os.getpid():  # This child is no worker, so it goes on from its own copy.
            self._file, self._owner = None, os.getpid()
        return self._file

    def _prepare_child(self, child_number: int) -> None:
        """Move the value to the file, for a child that is about to start. The caller holds the lock."""
        global _latest_file
        if self._is_in_worker():
            return
        self._value = self.read()
        self._child_number = child_number
        if self._file is None:
            with suppress(OSError):  # The child may not need the value. If it does, it raises an error that says why.
                file = _latest_file() if _latest_file else None
                if file is None or file.creator != os.getpid():
                    file = _SharedFile.create()
                    _latest_file = weakref.ref(file)
                file.write(file.slots_used, self._value)
                self._file, self._slot = file, file.slots_used
                file.slots_used += 1


_lock = threading.RLock()
_values: weakref.WeakSet[SharedValue[Any]] = weakref.WeakSet()
_latest_file: weakref.ref[_SharedFile] | None = None
_spawned: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_children_by_thread: dict[int, int] = {}


def _next_child_number() -> int:
    """Number a new child. Each thread has a range of its own, since two may be starting workers at the same time."""
    thread = threading.get_ident()
    _children_by_thread[thread] = _children_by_thread.get(thread, thread << 32) + 1
    return _children_by_thread[thread]


def _before_fork() -> None:
    _lock.acquire()
    child_number = _next_child_number()
    for value in list(_values):
        value._prepare_child(child_number)


os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)
