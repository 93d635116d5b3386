"""One epoch number for each pass over a dataset, agreed by all the workers of that pass.

A plain attribute fails both ways: what the main process sets never reaches a persistent worker, and what a fresh worker
counts dies with it. So the count lives in a nameless file that the workers inherit, under a lock that dies with its
holder.
"""

import fcntl
import json
import multiprocessing
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from multiprocessing import context, reduction
from typing import Any

from torch.utils.data import get_worker_info

_TICKETS = 8  # passes whose workers may still be starting


@dataclass
class Reading:
    """The clock of one consuming process. Ranks that were started from one parent share the file, not the count."""

    next: int = 0
    held: bool = False  # by set_epoch: passes no longer advance it
    just_set: bool = False  # no pass has begun since
    unfinished: int = 0  # workers of the latest pass
    tickets: list[Any] = field(default_factory=list)  # [pass key, epoch, workers that have come]


class EpochClock:
    def __init__(self, next: int = 0, held: bool = False) -> None:
        with tempfile.TemporaryFile() as file:
            self._attach(os.dup(file.fileno()))
        os.pwrite(self._descriptor, json.dumps({os.getpid(): asdict(Reading(next, held))}).encode(), 0)

    def _attach(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._passes = 0  # begun in this worker process
        weakref.finalize(self, os.close, descriptor).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is not None:  # on its way to a child process: share the file
            return _shared, (reduction.DupFd(self._descriptor),)
        reading = self.read()
        return EpochClock, (reading.next, reading.held)

    def read(self) -> Reading:
        with self._locked() as reading:
            return reading

    def set(self, epoch: int, *, hold: bool) -> None:
        with self._locked() as reading:
            reading.next, reading.held, reading.just_set, reading.unfinished = epoch, hold, True, 0

    def continue_after(self, epoch: int) -> None:
        """The running pass turned out to be this epoch."""
        with self._locked() as reading:
            if not reading.held:
                reading.next = epoch + 1

    def begin(self) -> tuple[int, bool]:
        """This pass's epoch, and whether the clock moved on from a pass that was abandoned."""
        worker = get_worker_info()
        with self._locked() as reading:
            if worker:
                key = [worker.seed - worker.id, self._passes, worker.num_workers]
                self._passes += 1
                ticket = next((ticket for ticket in reversed(reading.tickets) if ticket[0] == key), None)
                if ticket and worker.id not in ticket[2]:  # else the user reseeded torch, and this is a new pass
                    ticket[2].append(worker.id)
                    return ticket[1], False
                reading.tickets = [*reading.tickets[1 - _TICKETS :], [key, reading.next, [worker.id]]]
            begun = reading.next, reading.unfinished > 0 and not reading.held
            reading.next += not reading.held
            reading.just_set, reading.unfinished = False, worker.num_workers if worker else 1
            return begun

    def finish(self) -> None:
        """This worker has delivered its whole share."""
        with self._locked() as reading:
            reading.unfinished -= 1

    @contextmanager
    def _locked(self) -> Iterator[Reading]:
        parent = multiprocessing.parent_process() if get_worker_info() else None
        consumer = str(parent.pid if parent else os.getpid())
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            stored = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
            readings = json.loads(stored)
            maker = next(iter(readings.values()))
            reading = Reading(**readings[consumer]) if consumer in readings else Reading(maker["next"], maker["held"])
            yield reading
            os.pwrite(
                self._descriptor, json.dumps({**readings, consumer: vars(reading)}).encode().ljust(len(stored)), 0
            )
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


def _shared(handle: Any) -> EpochClock:
    clock = EpochClock.__new__(EpochClock)
    clock._attach(handle.detach())
    return clock
