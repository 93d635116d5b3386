"""Loader: the tuned path, with background decoding, pinning, copies to the device and checkpoints."""

import math
import warnings
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, Self

import torch

from shardio.errors import ShardWarning, UsageError, whole_number
from shardio.plan.epoch import Epoch
from shardio.torch.clock import Reading
from shardio.torch.dataset import ShardDataset
from shardio.torch.decoders import Decoders
from shardio.torch.device import Mover, choose
from shardio.torch.feed import Item, Stage
from shardio.torch.passes import begin_epoch
from shardio.torch.prefetch import MOST_BYTES, Prefetcher
from shardio.torch.run import Run
from shardio.torch.state import Position, warn_of_lost_resume
from shardio.torch.transform import CollateFunction
from shardio.torch.workers import CLOSED, Workers


class Loader:
    """Iterates over a ShardDataset's batches, made ahead of time in the background.

    Args:
        collate: A `Collate`, or any function of a list of examples.
        device: Where batches are delivered. A copy to a GPU runs on a side stream while the model works.
        pin_memory: Whether to pin; by default, when `device` is a GPU. Without a GPU nothing is pinned.
        workers: How many threads run transforms and collate functions. 0 does all work in the caller's, decoding too.
        processes: Make those workers processes. Threads help only code that releases the GIL.
        prefetch: How many batches to hold ready, or "auto" for as many as keep the consumer busy, up to 64 MB.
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
        prefetch: int | str = "auto",
    ) -> None:
        if not isinstance(dataset, ShardDataset):
            raise UsageError(f"Loader takes a ShardDataset, not {type(dataset).__name__}")
        self.dataset = dataset
        self.workers, self.processes = whole_number("workers", workers, 0), bool(processes)
        self._depth = None if prefetch == "auto" else whole_number("prefetch, unless 'auto',", prefetch)
        self.device, self.pin_memory = choose(device, pin_memory)
        self._batches = dataset.batches(collate)
        self._loaded: Position | None = None
        self._latest: Run | None = None
        self._open: set[Run] = set()

    def __len__(self) -> int:
        """The batches of a whole epoch on this rank."""
        return len(self._batches)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None, "_open": set()}

    def __iter__(self) -> Iterator[Any]:
        """A generator, so a pass begins at its first batch: frameworks call `iter` before they set the epoch."""
        rank, world = self._batches.ranks.resolve()
        position, epoch = self._begin(world)
        run = self._latest = Run(position)
        self._open.add(run)
        try:
            if position.steps >= epoch.steps:
                self._finish(run)
                return
            for batches, examples, tokens, cells, _ in self._start(run, epoch, rank):
                if not run.open:
                    break
                batch = next(batches)
                run.examples += examples
                run.tokens += tokens
                run.cells += cells
                position.steps += 1
                self._latest = run
                if position.steps == epoch.steps:  # a caller that trusts len() asks for nothing more
                    self._finish(run)
                    yield batch
                    return
                yield batch
            raise UsageError(CLOSED)
        finally:
            run.abandon()
            self._open.discard(run)

    @property
    def sampler(self) -> Self:
        """Lightning sets the epoch through `loader.sampler.set_epoch`."""
        return self

    @property
    def tokens_per_batch(self) -> float:
        """The dataset's, but with this loader's `pad_to` counted against a token budget."""
        return self._batches.tokens_per_batch

    @property
    def epoch(self) -> int:
        """The epoch of the running or latest pass, or the one just set or loaded."""
        return self._position().epoch

    @property
    def step(self) -> int:
        """The batches delivered so far in that epoch."""
        return self._position().step

    def set_epoch(self, epoch: int) -> None:
        """Make every pass from now on this epoch. After `load_state_dict`, the saved epoch keeps its position."""
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered: small, plain JSON, and the same on all ranks."""
        return self._position().save(self._batches.feed.fingerprint())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, on any number of ranks and workers."""
        position = Position.load(state, self._batches.feed.fingerprint())
        self.close()
        self._loaded, self._latest = position, None
        self._batches.clock.set(position.epoch, hold=False)

    def stats(self) -> dict[str, float]:
        """Figures of the running or latest pass on this rank. Tokens and padding are counted before any transform."""
        return (self._latest or Run(Position(0, 1))).stats()

    def close(self) -> None:
        """End any running pass and its workers. The loader can be iterated again."""
        for run in list(self._open):
            run.close()

    def _position(self) -> Position:
        clock, world = self._batches.clock.read(), self._batches.ranks.resolve()[1]
        if self._latest and (self._latest.open or not clock.just_set):
            return self._latest.position
        return self._resume_point(clock) or Position(clock.next, world)

    def _resume_point(self, clock: Reading) -> Position | None:
        """The loaded position, if the next pass begins there. It outlasts a peek at the dataset or at the loader."""
        if self._loaded and (clock.next == self._loaded.epoch if clock.held else self._latest is None):
            return self._loaded
        return None

    def _begin(self, world: int) -> tuple[Position, Epoch]:
        clock = self._batches.clock
        reading = clock.read()
        last = self._latest.position if self._latest else self._loaded
        if loaded := self._resume_point(reading):
            position = loaded.on(world)
            epoch = self._plan(position)
            # Unless the saved epoch was asked for, a finished one leads into the next.
            resumes = reading.held or position.steps < epoch.steps
            clock.set(loaded.epoch + (not resumes), hold=reading.held)
            if resumes:
                clock.begin()
                return position, epoch
        elif self._loaded and last and not reading.held and world == 1:  # on several ranks, begin_epoch warns
            warn_of_lost_resume(last.epoch, reading.next)
        self._loaded = None
        position = Position(begin_epoch(clock, world, self._batches.feed.options.shuffle), world)
        if last and last.epoch + 1 == position.epoch:
            self._warn_if_cut_short(last.on(world))
        return position, self._plan(position)

    def _finish(self, run: Run) -> None:
        self._loaded = None
        self._batches.clock.finish()
        run.close()

    def _warn_if_cut_short(self, position: Position) -> None:
        """Resumed on more ranks, an epoch takes more than len() steps in all. Lightning and the Trainer stop there."""
        past_len = position.history and position.step >= len(self)
        if past_len and (left := self._plan(position).steps - position.steps) > 0:
            warnings.warn(
                f"epoch {position.epoch} was resumed on another number of ranks, and its last {left} step(s) were left "
                "out. A trainer that counts steps up to len(loader) must resume mid-epoch on the ranks that saved",
                ShardWarning,
                stacklevel=4,
            )

    def _plan(self, position: Position) -> Epoch:
        layout = self._batches.feed.layout(position.planning_world)
        return Epoch(layout, position.epoch, position.world, position.history)

    def _start(self, run: Run, epoch: Epoch, rank: int) -> Iterator[Item]:
        feed, collate = self._batches.feed, self._batches.collate
        if not (is_tuned := feed.is_tuned(collate)):
            run.workers = Workers(feed.maker, collate, self.workers, self.processes)
        stage: Stage = Mover(self.device, self.pin_memory) if self.device or self.pin_memory else iter
        run.decoders = Decoders() if self.workers else None
        items = feed.batches(epoch, epoch.jobs(rank, run.position.steps), collate, stage, run.workers, run.decoders)
        if not self.workers:
            return run.timed(items)
        run.prefetcher = Prefetcher(items, self._depth, math.inf if self._depth else MOST_BYTES, quick=is_tuned)
        run.prefetcher.start()
        return chain.from_iterable(iter(run.prefetcher.take, []))
