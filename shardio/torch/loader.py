"""Loader: runs the pipeline in background threads, and saves and loads its position."""

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, Literal, Self

import numpy as np
import torch

from shardio.errors import UsageError, whole_number
from shardio.format.chunk import Array
from shardio.plan.schedule import EpochSchedule, WindowTask
from shardio.torch import advice, checkpoint, frameworks
from shardio.torch.background import BackgroundThreads, PrefetchDepth, Prefetcher
from shardio.torch.checkpoint import Position
from shardio.torch.cursor import Cursor
from shardio.torch.dataset import ShardDataset
from shardio.torch.device import DeviceTransfer, choose_device
from shardio.torch.pipeline import BatchCounts, BatchGroup
from shardio.torch.transform import CollateFunction, TransformPool

# Without user code, batches come in bursts, between which a round of windows is decoded, so the buffer must be deep.
# With it, the size of a batch is unknown, so the buffer must be shallow.
_AUTO_DEPTH = PrefetchDepth(first=128, most=65536)
_AUTO_DEPTH_WITH_USER_CODE = PrefetchDepth(first=8, most=64)


class Loader:
    """Iterates over the batches of a `ShardDataset`, which it decodes in the background.

    It is the fastest way to load, and it can resume at any step. It is not a `DataLoader`.

    Args:
        dataset: A dataset with `batch_size` or `max_tokens`.
        collate: A `Collate`, or any function of a list of examples, which is much slower. The default is `Collate()`.
        device: Where batches are delivered. A copy to a GPU runs on a side stream while the model works.
        pin_memory: Whether to pin batches. The default is to pin if `device` is a GPU. It needs a GPU.
        workers: How many threads run transforms and collate functions. With 0, all work is done in the caller's thread,
            decoding included.
        processes: Whether those workers are processes. Threads help only code that releases the GIL.
        prefetch: How many batches to hold ready. "auto" holds as many as keep the loop busy, up to about 64 MB.

    Example:
        >>> from shardio import Loader, ShardDataset
        >>> loader = Loader(ShardDataset("out/", columns=["token", "tag"], batch_size=24))
        >>> for epoch in range(2):
        ...     loader.set_epoch(epoch)
        ...     for token, tag in loader:
        ...         pass
        >>> loader.epoch, loader.step == len(loader)
        (1, True)
    """

    def __init__(
        self,
        dataset: ShardDataset,
        *,
        collate: CollateFunction | None = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool | None = None,
        workers: int = 1,
        processes: bool = False,
        prefetch: int | Literal["auto"] = "auto",
    ) -> None:
        if not isinstance(dataset, ShardDataset):
            raise UsageError(f"Loader takes a ShardDataset, not {type(dataset).__name__}")
        self.dataset = dataset
        self.workers = whole_number("workers", workers, 0)
        self.processes = bool(processes)
        self._prefetch = None if prefetch == "auto" else whole_number("prefetch, unless 'auto',", prefetch)
        self.device, self.pin_memory = choose_device(device, pin_memory)
        self._batches = dataset.batches(collate)
        self._pipeline = self._batches._pipeline
        self._cursor = Cursor(dataset._cursor)
        self._running: set[_RunningPass] = set()
        self._latest: _RunningPass | None = None
        # A worker process seeds the global generators for each batch, but a collator with a seed does not use those.
        if getattr(collate, "seed", None) is not None or not (self.workers and self.processes):
            advice.warn_of_global_masks(collate)

    def __repr__(self) -> str:
        return f"<Loader of {self.dataset!r}: {len(self):,} steps, at step {self.step:,} of epoch {self.epoch}>"

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch, which is the same on all ranks."""
        return len(self._batches)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": set(), "_latest": None}

    def __iter__(self) -> Iterator[Any]:
        # This is a generator, so the pass begins at its first batch. Frameworks call `iter` before they set the epoch.
        pipeline, cursor = self._pipeline, self._cursor
        rank, world_size = self.dataset._ranks.find_for_pass()
        current = cursor.begin(world_size, pipeline.count_steps, is_shuffled=pipeline.options.shuffle)
        position = current.position
        running = self._latest = _RunningPass()
        self._running.add(running)
        try:
            schedule = pipeline.schedule(position)
            if position.steps >= schedule.steps:
                cursor.finish(current)
                return
            groups = self._start(running, schedule, schedule.tasks(rank, position.steps))
            for batch in chain.from_iterable(map(running.begin_group, groups)):
                running.delivered += 1
                self._latest = running
                cursor.advance(current)
                if position.steps == schedule.steps:  # A caller that trusts len() asks for nothing after this batch.
                    cursor.finish(current)
                    running.close()
                    yield batch
                    return
                yield batch
                if running.stop_reason:
                    break
            raise UsageError(running.stop_reason)
        finally:
            cursor.close(current)
            running.close_when_dropped()
            self._running.discard(running)

    @property
    def sampler(self) -> Self:
        """The loader itself, because Lightning sets the epoch through `loader.sampler.set_epoch`."""
        return self

    @property
    def tokens_per_batch(self) -> float:
        """The dataset's `tokens_per_batch`, but with this loader's `pad_to` counted against a token budget."""
        return self._batches.tokens_per_batch

    @property
    def epoch(self) -> int:
        """The epoch of the running or latest pass, or the one that was just set or loaded."""
        return self._cursor.position(self._world_size()).epoch

    @property
    def step(self) -> int:
        """How many batches of that epoch have been delivered."""
        return self._cursor.position(self._world_size()).total_steps

    def set_epoch(self, epoch: int) -> None:
        """Use this epoch's order for all later passes, until `set_epoch` is called again.

        Args:
            epoch: The epoch, counted from 0. If it is the epoch of a loaded state, the loaded position is kept.
        """
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered. It is small, plain JSON, and the same on all ranks."""
        position = self._cursor.position(self._world_size(), for_checkpoint=True)
        return checkpoint.save_position(position, self._identity())

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next pass go on from a saved position, on any number of ranks and workers.

        Args:
            state: What `state_dict` returned. A state of other data or options is refused.
            strict: False accepts a state with another `batch_size` or `max_tokens`. The examples that its epoch has
                left are then put in new batches, and each comes once.
        """
        position = checkpoint.load_position(state, self._identity(), strict=strict)
        self._move_to(position)
        self._align_framework(position)

    def seek(self, step: int, epoch: int | None = None) -> None:
        """End any running pass, and make the next one begin at a step. Call it on all ranks.

        Args:
            step: How many batches of the epoch to skip. None of them is read.
            epoch: The epoch. The default is the loader's `epoch`.
        """
        self._move_to(self._find_position(step, epoch, may_be_end=True))

    def batch_at(self, step: int, epoch: int | None = None) -> Any:
        """Return the batch that this rank gets after `step` others. It reads one window, and moves nothing.

        Args:
            step: The batch's number, counted from 0. In a loop, that of the current batch is `loader.step - 1`.
            epoch: The epoch. The default is the loader's `epoch`.
        """
        position = self._find_position(step, epoch, may_be_end=False)
        schedule = self._pipeline.schedule(position)
        # With a stride of a whole epoch, the reader has only this step.
        tasks = schedule.tasks(self.dataset._ranks.find().rank, position.steps, every=schedule.steps)
        running = _RunningPass()
        try:
            return next(iter(next(self._start(running, schedule, islice(tasks, 1))).items))
        finally:
            running.close()

    def stats(self) -> dict[str, float]:
        """Return the figures of the running or latest pass on this rank.

        Returns:
            The `batches`, `examples` and `tokens` delivered, the share of `padding`, the `seconds` of the pass, the
            loop's `wait_seconds` for decoding and transforms, `examples_per_second`, and the depth of `prefetch`.
            Tokens and padding are counted before any transform.
        """
        return (self._latest or _RunningPass()).stats()

    def close(self) -> None:
        """End any running pass and its workers, as the end of a `with` block does. The loader can be iterated again."""
        for running in list(self._running):
            running.close()
        self._cursor.close_all()

    def _world_size(self) -> int:
        return self.dataset._ranks.find().world_size

    def _identity(self) -> checkpoint.Identity:
        return checkpoint.dataset_identity(self._pipeline.columns, self._pipeline.options)

    def _find_position(self, step: int, epoch: int | None, *, may_be_end: bool) -> Position:
        """Return the position after this many steps. In the current epoch, they count as the loader's `step` does."""
        step, world_size = whole_number("step", step, 0), self._world_size()
        position = self._cursor.position(world_size).on_ranks(world_size)
        if epoch is not None and whole_number("epoch", epoch, 0) != position.epoch:
            position = Position(int(epoch), world_size)
        first = position.total_steps - position.steps
        stop = first + self._pipeline.count_steps(position)
        if step < first:
            raise UsageError(
                f"the first {first:,} steps of epoch {position.epoch} ran on other ranks or with other batches, so "
                f"step {step:,} can only be found by a loader like the one that ran it"
            )
        if step > stop or (step == stop and not may_be_end):
            raise UsageError(f"epoch {position.epoch} has {stop:,} steps, counted from 0, so it has no step {step:,}")
        return Position(position.epoch, world_size, step - first, position.history)

    def _move_to(self, position: Position) -> None:
        self.close()
        self._latest = None
        self._cursor.load(position)

    def _start(
        self, running: "_RunningPass", schedule: EpochSchedule, tasks: Iterable[WindowTask]
    ) -> Iterator[BatchGroup]:
        """Start the workers of a pass, and return the batches of its tasks."""
        pipeline, collate = self._pipeline, self._batches.collate
        transfer = DeviceTransfer(self.device, self.pin_memory) if self.device or self.pin_memory else None
        depth = _AUTO_DEPTH
        if pipeline.runs_user_code(collate):
            running.pool = TransformPool(pipeline.builder(schedule), collate, self.workers, self.processes)
            depth = _AUTO_DEPTH_WITH_USER_CODE
        if self._prefetch:
            depth = PrefetchDepth(first=self._prefetch, most=self._prefetch, most_bytes=sys.maxsize)
        threads = running.threads = BackgroundThreads() if self.workers else None
        groups = pipeline.batches(schedule, tasks, collate, threads=threads, pool=running.pool, transfer=transfer)
        if threads is None:
            return running.timed(groups)
        running.prefetcher = Prefetcher(depth)
        running.prefetcher.start(groups, threads)
        return iter(running.prefetcher)

    def _align_framework(self, loaded: Position) -> None:
        """Deal with a framework that counts the steps of an epoch itself, if the state was saved on other ranks."""
        fit_loop = frameworks.lightning_fit_loop()
        if fit_loop is None and not frameworks.is_called_by_trainer():
            return
        world_size = self._world_size()
        position = loaded.on_ranks(world_size)
        if fit_loop is not None:
            if position.history:
                steps_left = self._pipeline.count_steps(position) - position.steps
                frameworks.set_lightning_step(fit_loop, len(self) - steps_left)
        elif loaded.world_size != world_size:
            frameworks.warn_of_trainer_resume(loaded.world_size, world_size)


class _RunningPass:
    """The workers of one pass of a `Loader`, and its figures."""

    def __init__(self) -> None:
        self.threads: BackgroundThreads | None = None
        self.prefetcher: Prefetcher[BatchGroup] | None = None
        self.pool: TransformPool | None = None
        self.stop_reason: str | None = None  # This says why the pass can deliver no more, once that is so.
        self._consumer = threading.current_thread()
        self.delivered = 0
        # These are the totals of the row groups that were delivered whole, and the counts of those that were begun.
        self._counts: tuple[Array, list[BatchCounts]] = np.zeros(3, np.int64), []
        self._began = time.perf_counter()
        self._ended: float | None = None
        self._wait_seconds = 0.0
        _all_passes.add(self)

    def begin_group(self, group: BatchGroup) -> Iterable[Any]:
        """Note a group's counts, and return its batches. The figures then need nothing more than `delivered`."""
        if group.counts is not None:
            totals, begun = self._counts
            unfinished = [group.counts]
            for counts in begun:
                if counts.turns[-1] < self.delivered:
                    totals = totals + counts.before(self.delivered)
                else:
                    unfinished.append(counts)
            self._counts = totals, unfinished
        return group.items

    def timed(self, groups: Iterator[BatchGroup]) -> Iterator[BatchGroup]:
        """Yield the groups, and count the time to decode them as waiting. This is for a pass without threads."""
        began = time.perf_counter()
        for group in groups:
            self._wait_seconds += time.perf_counter() - began
            yield group
            began = time.perf_counter()

    def stats(self) -> dict[str, float]:
        seconds = (self._ended or time.perf_counter()) - self._began
        (totals, begun), delivered = self._counts, self.delivered
        examples, tokens, cells = sum((counts.before(delivered) for counts in begun), totals).tolist()
        return {
            "batches": delivered,
            "examples": examples,
            "tokens": tokens,
            "padding": 1 - tokens / cells if cells else 0.0,
            "seconds": seconds,
            "wait_seconds": self.prefetcher.wait_seconds if self.prefetcher else self._wait_seconds,
            "examples_per_second": examples / seconds if examples else 0.0,
            "prefetch": self.prefetcher.depth if self.prefetcher else 0,
        }

    def close(self, wait: bool = True) -> None:
        """End the workers. Closing a pass again does no harm."""
        self.stop_reason = self.stop_reason or (
            "the loader was closed, or given a state or a step, during this pass: leave the loop, and begin a new one"
        )
        self._ended = self._ended or time.perf_counter()
        for workers in (self.prefetcher, self.threads, self.pool):
            if workers:
                workers.stop()
        if self.pool:
            self.pool.join(wait)
        if self.threads and wait:
            self.threads.join()
        if self.prefetcher:
            self.prefetcher.discard_items()

    def close_when_dropped(self) -> None:
        """Close a pass whose iterator is gone. The garbage collector may do this in a worker, which must not wait."""
        if self.stop_reason is None:
            self.close(wait=threading.current_thread() is self._consumer)

    def disown(self) -> None:
        """In a forked child, let go of the workers, which belong to the parent."""
        if self.threads is not None:
            self.threads = self.prefetcher = self.pool = None
            self.stop_reason = self.stop_reason or (
                "this pass was begun by the parent process, and its threads did not survive the fork: "
                "begin a new pass in this process, with load_state_dict(loader.state_dict()) to go on where it was"
            )


_all_passes: weakref.WeakSet[_RunningPass] = weakref.WeakSet()


@atexit.register
def _close_all_passes() -> None:
    """End the threads in good order. If the interpreter killed one inside torch, the process would abort."""
    for running in list(_all_passes):
        running.close()


def _disown_all_passes() -> None:
    for running in list(_all_passes):
        running.disown()


os.register_at_fork(after_in_child=_disown_all_passes)
