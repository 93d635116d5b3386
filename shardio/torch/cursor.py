"""The cursor: which epoch comes next, how far the current one has got, and where a loaded checkpoint resumes.

`Loader`, `TokenStream` and the workers of a DataLoader all use it, so these rules hold for each of them:

- Every pass is the next epoch, until `set_epoch` fixes the number.
- All the workers of one DataLoader iterator get the same epoch.
- After `load`, the next pass begins at the loaded position, unless `set_epoch` chose another epoch. If the loaded epoch
  was finished and was not asked for, the pass is the epoch after it.
- The position is that of the pass which delivered the latest batch, unless that pass was only a peek.

A peek is a short second pass, such as `next(iter(loader))`, which is made while the training loop's pass is still open.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import get_worker_info

from shardio.errors import ShardWarning, whole_number
from shardio.torch.checkpoint import Position
from shardio.torch.shared import SharedValue

_MOST_STARTING_PASSES = 256  # A pass normally leaves the list at once. One whose workers were killed never does.
_LONGEST_PEEK = 10  # This is in batches. A pass that was left after more is taken for a training loop.

_WorkerKey = tuple[int, int]  # It names one DataLoader's workers, and counts the passes that each of them has begun.


@dataclass
class _EpochState:
    """What all the ways of iterating over one dataset have in common."""

    next_epoch: int = 0  # The epoch of the next pass.
    is_fixed: bool = False  # Whether `set_epoch` was called, so that passes do not advance the epoch.
    # The epoch of the latest pass, or None if none has begun since the epoch was set or loaded.
    latest_epoch: int | None = None
    latest_is_in_workers: bool = False  # Whether that pass runs in DataLoader workers.
    unfinished_readers: int = 0  # How many readers of that pass have not yet delivered their whole share.
    # For each pass that some of its workers have yet to begin, this has its epoch and how many of them are missing.
    starting: dict[_WorkerKey, tuple[int, int]] = field(default_factory=dict)

    def reset(self, epoch: int, *, is_fixed: bool) -> None:
        self.next_epoch, self.is_fixed = epoch, is_fixed
        self.latest_epoch, self.latest_is_in_workers, self.unfinished_readers = None, False, 0

    def record_pass(self, epoch: int) -> None:
        self.latest_epoch = epoch
        if not self.is_fixed:
            self.next_epoch = epoch + 1


@dataclass
class _ResumeState:
    """A loaded position. It is kept until a pass from it has finished, so that it outlasts a peek."""

    position: Position | None = None
    was_begun: bool = False  # Whether some pass has begun at the position.
    loads: int = 0  # Counts the loads, so that a worker which outlives its pass cannot discard a newer position.

    def for_next_pass(self, epochs: _EpochState) -> Position | None:
        """Return the position if the next pass begins there."""
        if self.position is None:
            return None
        applies = epochs.next_epoch == self.position.epoch if epochs.is_fixed else not self.was_begun
        return self.position if applies else None


class Pass:
    """One iteration over an epoch, or over the rest of one."""

    def __init__(self, position: Position, loads: int, worker_key: _WorkerKey | None) -> None:
        self.position = position
        self.loads = loads  # This is the count of loads when the pass began.
        self.worker_key = worker_key
        self.is_finished = False  # The pass has delivered its last batch.
        self.is_open = True  # Its iterator may still be asked for more.
        self.is_overtaken = False  # Another pass has finished since this one delivered its latest batch.
        self._first_step = position.steps

    @property
    def delivered(self) -> int:
        """The batches that this pass has delivered."""
        return self.position.steps - self._first_step

    def is_peek_within(self, outer: "Pass") -> bool:
        """Return whether this looks like a peek from within the loop over an open pass that was used before it."""
        if self.is_finished or outer.is_overtaken:
            return False
        if self.is_open:  # It may be a new loop that is about to go on, so only its first batch counts as a peek.
            return self.delivered <= 1 < outer.delivered
        return self.delivered <= min(outer.delivered, _LONGEST_PEEK)


class Cursor:
    """The epoch and position of one dataset or loader.

    Args:
        parent: A dataset's cursor. A loader shares its dataset's epoch, but has a position of its own.
    """

    def __init__(self, parent: "Cursor | None" = None) -> None:
        self._epochs: SharedValue[_EpochState] = parent._epochs if parent else SharedValue(_EpochState())
        self._resume = SharedValue(_ResumeState())
        self._passes: list[Pass] = []  # These are the open passes and the latest one, in order of their last use.
        self._parent = parent
        self._passes_in_worker = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_passes": []}

    @property
    def next_epoch(self) -> int:
        """The epoch of the next pass, if no position is loaded."""
        return self._epochs.read().next_epoch

    @property
    def fixed_epoch(self) -> int | None:
        """The epoch that `set_epoch` has chosen, if it was called."""
        epochs = self._epochs.read()
        return epochs.next_epoch if epochs.is_fixed else None

    @property
    def epoch_in_workers(self) -> int | None:
        """The epoch of the latest pass, if this process left it to DataLoader workers."""
        epochs = self._epochs.read()
        return epochs.latest_epoch if epochs.latest_is_in_workers and get_worker_info() is None else None

    def set_epoch(self, epoch: int) -> None:
        """Use this epoch for all later passes."""
        epoch = whole_number("epoch", epoch, 0)
        with self._epochs.update() as epochs:
            epochs.reset(epoch, is_fixed=True)

    def load(self, position: Position) -> None:
        """End the open passes, and make the next one begin at this position."""
        self.close_all()
        self._passes = []
        with self._epochs.update() as epochs, self._resume.update() as resume:
            epochs.reset(position.epoch, is_fixed=False)
            resume.position, resume.was_begun = position, False
            resume.loads += 1

    def position(self, world_size: int, *, for_checkpoint: bool = False) -> Position:
        """Return the position after the last batch delivered, or the one that was just set or loaded."""
        epochs = self._epochs.read()
        current, is_certain = self._current_pass(epochs.next_epoch if epochs.is_fixed else None)
        is_running = current is not None and current.is_open and not current.is_finished
        if current is None or (epochs.latest_epoch is None and not is_running):
            return self._resume.read().for_next_pass(epochs) or Position(epochs.next_epoch, world_size)
        if for_checkpoint and not is_certain:
            warnings.warn(
                f"two iterators have been in use at once, and this state is of the one at step "
                f"{current.position.total_steps} of epoch {current.position.epoch}. If the other one is the training "
                "loop's, delete the iterator that is no longer needed, or use a second loader for it",
                ShardWarning,
                stacklevel=3,
            )
        return current.position

    def begin(
        self, world_size: int, count_steps: Callable[[Position], int], *, is_shuffled: bool, one_reader: bool = False
    ) -> Pass:
        """Begin a pass, or join the one that another worker of the same DataLoader has begun.

        Args:
            world_size: The number of ranks.
            count_steps: Returns the `steps` at which a position's epoch ends.
            is_shuffled: Whether the order depends on the epoch.
            one_reader: Whether only one of a DataLoader's workers begins the pass, and not all of them.
        """
        worker = get_worker_info()
        readers = 1 if one_reader or worker is None else worker.num_workers
        key = self._worker_pass_key()
        before, resume = self._epochs.read(), self._resume.read()
        loaded = resume.for_next_pass(before)
        if loaded is not None:
            position = loaded.on_ranks(world_size)
            if not before.is_fixed and position.steps >= count_steps(position):
                position = Position(position.epoch + 1, world_size)
            self._take_epoch(position.epoch, readers, key)
        else:
            epoch, follows_unfinished_pass = self._take_epoch(None, readers, key)
            position = Position(epoch, world_size)
            if not before.is_fixed:
                self._warn_of_new_epoch(epoch, resume.position, follows_unfinished_pass and is_shuffled, world_size)
            self._warn_if_cut_short(position, resume.position, count_steps)
        if resume.position is not None:
            self._update_resume(resume.loads, keep=loaded is not None and loaded.epoch == position.epoch)

        new_pass = Pass(position, resume.loads, key)
        self._make_latest(new_pass)
        return new_pass

    def advance(self, current: Pass) -> None:
        """Count one delivered batch."""
        current.position.steps += 1
        if not self._passes or self._passes[-1] is not current:
            self._make_latest(current)

    def finish(self, current: Pass) -> None:
        """Record that a pass has delivered its last batch."""
        if current.is_finished:
            return
        current.is_finished = True
        for other in self._passes:
            other.is_overtaken = other is not current
        with self._epochs.update() as epochs:
            epochs.unfinished_readers -= 1
        self._update_resume(current.loads, keep=False)

    def close(self, ended: Pass) -> None:
        """Record that a pass's iterator is exhausted or gone."""
        was_current = self._current_pass()[0] is ended
        ended.is_open = False
        if was_current:
            self._make_latest(ended)
        elif self._passes and self._passes[-1] is not ended:
            self._passes = [other for other in self._passes if other is not ended]

    def withdraw(self, abandoned: Pass) -> None:
        """Take this worker out of a pass that the DataLoader has abandoned, if others have yet to begin it.

        That happens to persistent workers when a wrapper, such as a ChainDataset, begins the pass only as each worker
        reaches it. The others now never will, so this worker would stay one pass ahead of them.
        """
        key, worker = abandoned.worker_key, get_worker_info()
        if key is None or worker is None:
            return
        with self._epochs.update() as epochs:
            if key in epochs.starting:
                (self._parent or self)._passes_in_worker -= 1
                epoch, missing = epochs.starting.pop(key)
                if missing + 1 < worker.num_workers:
                    epochs.starting[key] = epoch, missing + 1

    def close_all(self) -> None:
        """Record that no open pass will deliver any more."""
        for open_pass in self._passes:
            self.close(open_pass)

    def change_epoch(self, current: Pass, epoch: int) -> None:
        """Give a pass that has delivered nothing another epoch. Later passes follow on from that one."""
        current.position.epoch = epoch
        with self._epochs.update() as epochs:
            epochs.record_pass(epoch)

    def _take_epoch(self, wanted: int | None, readers: int, key: _WorkerKey | None) -> tuple[int, bool]:
        """Return a new pass's epoch, and whether the pass before it was left unfinished."""
        with self._epochs.update() as epochs:
            if key is not None and key in epochs.starting:
                epoch, missing = epochs.starting.pop(key)
                follows_unfinished_pass = False
            else:
                epoch, missing = epochs.next_epoch if wanted is None else wanted, readers
                follows_unfinished_pass = epochs.unfinished_readers > 0
                epochs.record_pass(epoch)
                epochs.latest_is_in_workers = key is not None
                epochs.unfinished_readers = readers if key else 1
            if key and missing > 1:
                epochs.starting[key] = epoch, missing - 1
                if len(epochs.starting) > _MOST_STARTING_PASSES:
                    del epochs.starting[next(iter(epochs.starting))]
        return epoch, follows_unfinished_pass

    def _worker_pass_key(self) -> _WorkerKey | None:
        """In a DataLoader worker, return a key that is the same in all the workers of the pass that now begins."""
        group = self._epochs.worker_group()
        if group is None:
            return None
        root = self._parent or self
        root._passes_in_worker += 1
        return group, root._passes_in_worker

    def _update_resume(self, loads: int, *, keep: bool) -> None:
        with self._resume.update() as resume:
            if resume.loads == loads:
                resume.was_begun = True
                if not keep:
                    resume.position = None

    def _make_latest(self, latest: Pass) -> None:
        latest.is_overtaken = False
        self._passes = [*(other for other in self._passes if other.is_open and other is not latest), latest]

    def _current_pass(self, fixed_epoch: int | None = None) -> tuple[Pass | None, bool]:
        """Return the last used pass that is not a peek, and whether it is certain that the user means that one."""
        # After `set_epoch`, the user has moved on from any other epoch, even if an iterator over it is kept.
        passes = [each for each in self._passes if each.position.epoch == fixed_epoch]
        if all(each.is_overtaken for each in passes):
            passes = self._passes
        if not passes:
            return None, True
        index = len(passes) - 1
        while any(passes[index].is_peek_within(outer) for outer in passes[:index]):
            index -= 1
        earlier, current, later = passes[:index], passes[index], passes[index + 1 :]
        # Only a pass of a single batch is surely not the loop. If it is newer and still open, it may yet become one.
        could_be_loop = any(other.delivered > 1 for other in earlier + later) or any(other.is_open for other in later)
        return current, not could_be_loop

    def _warn_of_new_epoch(
        self, epoch: int, loaded: Position | None, follows_unfinished: bool, world_size: int
    ) -> None:
        """Warn if moving on to the next epoch loses a loaded position, or may put the ranks out of step."""
        if loaded is not None and loaded.total_steps and not any(other.is_open for other in self._passes):
            message = (
                f"the resumed pass over epoch {loaded.epoch} was not finished, and this one is epoch {epoch}. "
                f"To go on from the loaded state after a peek, call set_epoch({loaded.epoch})"
            )
        elif follows_unfinished and world_size > 1:
            message = (
                f"the last pass was not finished, and this one is epoch {epoch}. If only some ranks stopped early or "
                "peeked, they now shuffle differently from the rest: call set_epoch(n) before each pass"
            )
        else:
            return
        warnings.warn(message, ShardWarning, stacklevel=4)

    def _warn_if_cut_short(
        self, new: Position, loaded: Position | None, count_steps: Callable[[Position], int]
    ) -> None:
        """Warn if the last epoch was stopped after `len()` steps. Resumed on more ranks, it takes more in all."""
        last = self._passes[-1].position if self._passes else loaded
        if last is None or last.epoch + 1 != new.epoch:
            return
        last = last.on_ranks(new.world_size)
        if last.history and last.total_steps >= count_steps(new) and (left := count_steps(last) - last.steps) > 0:
            warnings.warn(
                f"epoch {last.epoch} was resumed on another number of ranks or with another size of batches, and its "
                f"last {left} step(s) were left out. A trainer that counts steps up to len(loader) must resume "
                "mid-epoch on the ranks that saved, and with their batches",
                ShardWarning,
                stacklevel=4,
            )
