"""TokenStream: language-model batches from contiguous lanes of one long text."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from shardio.errors import UsageError, whole_number
from shardio.format.vocab import Vocab
from shardio.read.lanes import Text
from shardio.read.opened import OpenSubset
from shardio.read.subset import Subset
from shardio.storage.folders import StorageOptions
from shardio.storage.local import PathLike
from shardio.torch import prepared
from shardio.torch.clock import EpochClock
from shardio.torch.ranks import Ranks
from shardio.torch.state import Position, warn_of_lost_resume


class TokenStream(IterableDataset[tuple[Tensor, Tensor]]):
    """Batches `(x, y)` for truncated back-propagation: each row of `x` goes on where that of the last batch ended.

    The examples are joined into a text of n tokens. With `jump = n // lanes`, lane j reads `jump` tokens from token
    `j * jump`. `x` and `y` are int64 [batch, time], and `y` is one token on, modulo n.

    Args:
        path: A dataset, or a part of one from `split` or `head`.
        batch_size: The lanes of each rank.
        bptt: The steps in a window. An epoch's last window may be shorter.
        column: Lists of strings or ints. By default the tokens, else the first list.
        vocab: Vocabularies by column, such as the training stream's `.vocab`, in place of this dataset's own.
        distributed: False gives every rank that is found the whole text, and not lanes of its own.
        rank, world_size: This process's share, in place of what torch.distributed or the environment says.
        storage_options: For the file system of a remote dataset.
    """

    def __init__(
        self,
        path: PathLike | Subset,
        *,
        batch_size: int,
        bptt: int,
        column: str | None = None,
        vocab: Mapping[str, Vocab] | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self.batch_size, self.bptt = whole_number("batch_size", batch_size), whole_number("bptt", bptt)
        self._ranks = Ranks.of(rank, world_size, distributed, shuffle=True)
        text = self._text = Text(OpenSubset.of(path, storage_options), column, vocab)
        self._jump()  # refuses too short a text now
        self._clock = EpochClock()
        # A loaded step must reach persistent workers, as the epoch does. Both read 0 while there is none.
        self._loaded_epoch, self._loaded_step = EpochClock(), EpochClock()
        self._latest: Position | None = None
        self._running: Position | None = None
        self._loads = 0  # tells a running pass that it is out of date
        self._fingerprint = text.fingerprint()
        text.warn_of_other_ids()

    @property
    def vocab(self) -> Mapping[str, Vocab]:
        """The vocabulary in use for each column of strings."""
        return self._text.vocab

    @property
    def epoch(self) -> int:
        """The epoch of the running or latest pass, or the one just set or loaded."""
        clock = self._clock.read()
        return clock.next - (not clock.held) if self._in_worker_pass() else self._position().epoch

    @property
    def step(self) -> int:
        """The windows delivered so far in that epoch."""
        return self._position().step

    def set_epoch(self, epoch: int) -> None:
        """Make every pass from now on this epoch. After `load_state_dict`, the saved epoch keeps its position."""
        _refuse_accelerate()
        self._clock.set(whole_number("epoch", epoch, 0), hold=True)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last window delivered: small, plain JSON, and the same on all ranks."""
        return self._position().save(self._identity())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, on any ranks that have as many lanes in all."""
        position = Position.load(state, self._identity())
        if position.step > len(self):
            raise UsageError(f"the state is at step {position.step:,}, and an epoch has {len(self):,}")
        if _is_idle_worker():
            return
        self._loads += 1
        self._latest = self._running = None
        self._loaded_epoch.set(position.epoch, hold=True)
        self._loaded_step.set(position.step, hold=True)
        self._clock.set(position.epoch, hold=False)

    def __len__(self) -> int:
        """The windows of a whole epoch, which are as many on every rank."""
        return -(-self._jump() // self.bptt)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """A generator, so a pass begins at its first window: frameworks call `iter` before they set the epoch."""
        _refuse_accelerate()
        if _is_idle_worker():
            return
        jump, windows, loads = self._jump(), len(self), self._loads
        firsts = (self._ranks.resolve()[0] * self.batch_size + np.arange(self.batch_size)) * jump
        position = self._running = self._latest = self._begin()
        try:
            if position.steps == windows:
                self._finish()
            for window in self._text.windows(firsts, position.steps * self.bptt, jump, self.bptt):
                x, y = window[:, :-1].astype(np.int64, "C"), window[:, 1:].astype(np.int64, "C")
                position.steps += 1
                self._running = self._latest = position
                if position.steps == windows:  # a caller that trusts len() asks for nothing more
                    self._finish()
                yield torch.from_numpy(x), torch.from_numpy(y)
                if self._loads != loads and position.steps < windows:
                    raise UsageError("the stream was given a state during this pass")
        finally:
            if self._running is position:
                self._running = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None, "_running": None}

    def __repr__(self) -> str:
        text = self._text
        return f"<TokenStream {text.store.folder.label!r}: {text.tokens:,} tokens of {text.column.name!r}>"

    def _lanes(self) -> int:
        return self.batch_size * self._ranks.resolve()[1]

    def _jump(self) -> int:
        text, lanes = self._text, self._lanes()
        if text.tokens < lanes:
            raise UsageError(
                f"{text.store.folder.label} gives {text.tokens:,} tokens of {text.column.name!r}, "
                f"too few for {lanes:,} lanes (batch_size times the number of ranks)"
            )
        return text.tokens // lanes

    def _identity(self) -> dict[str, Any]:
        return {**self._fingerprint, "batch_size * world_size": self._lanes(), "bptt": self.bptt}

    def _in_worker_pass(self) -> bool:
        """Whether the latest pass is a DataLoader worker's. Only those stay unfinished on the clock."""
        return self._clock.read().unfinished > 0 and not get_worker_info()

    def _position(self) -> Position:
        if self._in_worker_pass():
            raise UsageError(
                "a DataLoader's workers read ahead, so the stream cannot tell how many windows were delivered. "
                "Iterate over the stream itself or with num_workers=0; between epochs, call set_epoch first"
            )
        clock = self._clock.read()
        if self._latest and (self._running or not clock.just_set):
            return self._latest
        loaded = self._loaded()
        return loaded if loaded.epoch == clock.next else Position(clock.next, 1)

    def _loaded(self) -> Position:
        """Places count windows of all lanes, so they are the same on any number of ranks."""
        return Position(self._loaded_epoch.read().next, 1, self._loaded_step.read().next)

    def _begin(self) -> Position:
        loaded, clock = self._loaded(), self._clock.read()
        if not clock.held and (loaded.epoch, loaded.steps) == (clock.next, len(self)):
            self._clock.continue_after(loaded.epoch)  # unless it was asked for, a finished epoch leads into the next
        epoch, _ = self._clock.begin()
        if not get_worker_info():
            self._clock.finish()
        if epoch == loaded.epoch:
            return loaded
        if 0 < loaded.steps < len(self) and not clock.held:
            warn_of_lost_resume(loaded.epoch, epoch)
        self._loaded_step.set(0, hold=True)
        return Position(epoch, 1)

    def _finish(self) -> None:
        self._running = None
        if not (get_worker_info() and self._clock.read().just_set):  # a worker may outlive its pass, and a new load
            self._loaded_step.set(0, hold=True)


def _is_idle_worker() -> bool:
    """One worker reads for all: taking turns, each would have to decode every block."""
    worker = get_worker_info()
    return worker is not None and worker.id > 0


def _refuse_accelerate() -> None:
    if prepared.is_calling():
        raise UsageError(
            "Accelerate's prepared DataLoader reads ahead and deals windows to the processes in turn, which breaks "
            "the lanes. Iterate over the TokenStream itself: it gives each rank lanes of its own"
        )
