"""TokenStream: language-model batches from contiguous lanes of one long text."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from shardio.errors import UsageError, whole_number
from shardio.format.vocab import Vocab
from shardio.read.subset import OpenSubset, Subset
from shardio.read.text import TokenText
from shardio.storage.interface import PathLike, StorageOptions
from shardio.torch import checkpoint, frameworks
from shardio.torch.checkpoint import Position
from shardio.torch.cursor import Cursor
from shardio.torch.ranks import RankFinder

# A step covers the lanes of all ranks, so a position means the same on any number of them, and is kept as if for one.
_WORLD_SIZE = 1


class TokenStream(IterableDataset[tuple[Tensor, Tensor]]):
    """Batches `(x, y)` for truncated back-propagation: each row of `x` goes on where that of the last batch ended.

    The examples are joined into one text of n tokens, which is cut into lanes of `n // lanes` tokens. `x` and `y` are
    int64 tensors of shape [batch, time], and `y` is one token further on, modulo n.

    Args:
        path: A folder or a URL, or a subset from `split` or `head`.
        batch_size: The number of lanes on each rank.
        bptt: The tokens that a batch takes from each lane. The last batch of an epoch may be shorter.
        column: A column of lists of strings or ints. The default is the tokens, else the first list.
        vocab: Vocabularies by column, such as the training stream's `.vocab`, in place of this dataset's own.
        distributed: False gives every rank the whole text, in place of lanes of its own.
        rank: This process's rank, in place of what torch.distributed or the environment says.
        world_size: The number of ranks, which goes with `rank`.
        storage_options: Options for the fsspec file system of a URL.

    Example:
        >>> from shardio import TokenStream
        >>> x, y = next(iter(TokenStream("out/", batch_size=2, bptt=5)))
        >>> x.shape, x[:, 1:].equal(y[:, :-1])
        (torch.Size([2, 5]), True)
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
        self.batch_size = whole_number("batch_size", batch_size)
        self.bptt = whole_number("bptt", bptt)
        self._ranks = RankFinder.of(rank, world_size, distributed, shuffle=True)
        self._text = TokenText(OpenSubset.of(path, storage_options), column, vocab)
        self._lane_length()  # This refuses a text that is too short.
        self._text_identity = checkpoint.text_identity(self._text)
        self._cursor = Cursor()
        self._text.warn_of_other_ids()

    @property
    def vocab(self) -> Mapping[str, Vocab]:
        """The vocabulary in use for each column of strings."""
        return self._text.vocab

    @property
    def epoch(self) -> int:
        """The epoch of the running or latest pass, or the one that was just set or loaded."""
        in_workers = self._cursor.epoch_in_workers
        return self._cursor.position(_WORLD_SIZE).epoch if in_workers is None else in_workers

    @property
    def step(self) -> int:
        """How many batches of that epoch have been delivered."""
        self._require_known_position()
        return self._cursor.position(_WORLD_SIZE).total_steps

    def set_epoch(self, epoch: int) -> None:
        """Give all later passes this number, until `set_epoch` is called again. Every epoch has the same batches.

        Args:
            epoch: The epoch, counted from 0. If it is the epoch of a loaded state, the loaded position is kept.
        """
        _refuse_accelerate()
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered. It is small, plain JSON, and the same on all ranks."""
        self._require_known_position()
        return checkpoint.save_position(self._cursor.position(_WORLD_SIZE, for_checkpoint=True), self._identity())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, on any ranks that have the same number of lanes in all.

        Args:
            state: What `state_dict` returned. A state of other data or options is refused.
        """
        saved = checkpoint.load_position(state, self._identity())
        if saved.total_steps > len(self):
            raise UsageError(f"the state is at step {saved.total_steps:,}, and an epoch has {len(self):,}")
        if not _is_idle_worker():
            self._cursor.load(Position(saved.epoch, _WORLD_SIZE, saved.total_steps))

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch, which is the same on all ranks."""
        return -(-self._lane_length() // self.bptt)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        # This is a generator, so the pass begins at its first batch. Frameworks call `iter` before they set the epoch.
        _refuse_accelerate()
        if _is_idle_worker():
            return
        cursor, lane_length, steps = self._cursor, self._lane_length(), len(self)
        lanes = self._ranks.find_for_pass().rank * self.batch_size + np.arange(self.batch_size)
        lane_starts = lanes * lane_length
        current = cursor.begin(_WORLD_SIZE, lambda position: steps, is_shuffled=False, one_reader=True)
        position = current.position
        try:
            if position.steps == steps:
                cursor.finish(current)
            for tokens in self._text.read_lanes(lane_starts, position.steps * self.bptt, lane_length, self.bptt):
                if not current.is_open:
                    raise UsageError("the stream was given a state during this pass")
                cursor.advance(current)
                if position.steps == steps:  # A caller that trusts len() asks for nothing after this batch.
                    cursor.finish(current)
                x, y = tokens[:, :-1].astype(np.int64, "C"), tokens[:, 1:].astype(np.int64, "C")
                yield torch.from_numpy(x), torch.from_numpy(y)
        finally:
            cursor.close(current)

    def __repr__(self) -> str:
        text = self._text
        return f"<TokenStream {text.store.folder.label!r}: {text.tokens:,} tokens of {text.column.name!r}>"

    def _count_lanes(self) -> int:
        return self.batch_size * self._ranks.find().world_size

    def _lane_length(self) -> int:
        text, lanes = self._text, self._count_lanes()
        if text.tokens < lanes:
            raise UsageError(
                f"{text.store.folder.label} gives {text.tokens:,} tokens of {text.column.name!r}, "
                f"too few for {lanes:,} lanes (batch_size times the number of ranks)"
            )
        return text.tokens // lanes

    def _identity(self) -> checkpoint.Identity:
        return checkpoint.stream_identity(self._text_identity, self._count_lanes(), self.bptt)

    def _require_known_position(self) -> None:
        if self._cursor.epoch_in_workers is not None:
            raise UsageError(
                "a DataLoader's workers read ahead, so the stream cannot tell how many batches were delivered. "
                "Iterate over the stream itself or with num_workers=0; between epochs, call set_epoch first"
            )


def _is_idle_worker() -> bool:
    """Return whether this is any DataLoader worker but the first. If they took turns, each would decode every block."""
    worker = get_worker_info()
    return worker is not None and worker.id > 0


def _refuse_accelerate() -> None:
    if frameworks.is_called_by_accelerate():
        raise UsageError(
            "Accelerate's prepared DataLoader reads ahead and gives batches to the processes in turn, which breaks "
            "the lanes. Iterate over the TokenStream itself: it gives each rank lanes of its own"
        )
