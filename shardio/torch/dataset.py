"""ShardDataset: a dataset's examples or batches, shuffled, bucketed and shared out over ranks and workers."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from shardio.errors import ShardWarning, UsageError, parse_size, whole_number
from shardio.format.vocab import Vocab
from shardio.plan.epoch import Epoch
from shardio.plan.options import PlanOptions
from shardio.read.memory import FrameCache
from shardio.read.supply import Data, Supply
from shardio.read.view import View
from shardio.storage.folders import StorageOptions
from shardio.torch import prepared
from shardio.torch.clock import EpochClock
from shardio.torch.collate import Collate
from shardio.torch.example import Example
from shardio.torch.feed import Feed
from shardio.torch.passes import Pass
from shardio.torch.ranks import Ranks
from shardio.torch.transform import BatchTransform, CollateFunction, Transform


class ShardDataset(IterableDataset[Example]):
    """An iterable dataset over a folder that shardio wrote. Each pass is the next epoch, until `set_epoch` is called.

    Args:
        path: A folder or URL, a part of one from `split` or `head`, or several from `mix`.
        columns: The columns to read, in the order in which a batch unpacks. All by default.
        batch_size: Examples in a batch. Give a DataLoader that forms batches the same.
        max_tokens: A budget for rows times padded width, in place of `batch_size`.
        pack_to: Pack whole examples side by side into rows of this length. `batch_size` then counts rows.
        overlong: For an example over `max_tokens` or `pack_to`: "error", "truncate", or "alone" in a batch of its own.
        shuffle: False gives stored order, with no buckets.
        bucket: Whether a batch holds examples of like length.
        window: About how many examples are shuffled and bucketed together.
        lanes: How many windows are read side by side. Given, the order no longer depends on the number of ranks.
        drop_last: Leave out the examples that do not fill a whole step.
        transform: `transform(example, rng)` returns the example. Draw random numbers from `rng`.
        batch_transform: `batch_transform(batch, rng)` returns the batch. It runs after padding.
        vocab: Vocabularies by column, such as the training set's `.vocab`, in place of this dataset's own.
        unseen_labels: For labels that `vocab` lacks: "error", or "ignore" to make them -100.
        raw: Columns to keep as strings.
        chars: Add a column "chars" with the ids of this many characters of each token.
        length_column: The list column that lengths and buckets follow. By default the tokens, else the first list.
        distributed: Whether each rank that is found reads its share (True) or everything (False).
        rank, world_size: This process's share, in place of what torch.distributed or the environment says.
        memory_cache: Keep up to this many bytes of decompressed blocks, such as "2GB", for later epochs.
        storage_options: For the file system of a URL.
    """

    def __init__(
        self,
        path: Data,
        *,
        columns: str | Iterable[str] | None = None,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        pack_to: int | None = None,
        overlong: str = "error",
        shuffle: bool = True,
        bucket: bool = True,
        window: int | None = None,
        lanes: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        transform: Transform | None = None,
        batch_transform: BatchTransform | None = None,
        vocab: Mapping[str, Vocab] | None = None,
        unseen_labels: str = "error",
        raw: str | Iterable[str] = (),
        chars: int | None = None,
        length_column: str | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        memory_cache: int | str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        options = PlanOptions(
            batch_size, max_tokens, overlong, bool(shuffle), bool(bucket), window, lanes, seed, bool(drop_last), pack_to
        )
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of (example, rng), not {transform!r}")
        if batch_transform is not None and not callable(batch_transform):
            raise UsageError(f"batch_transform must be a function of (batch, rng), not {batch_transform!r}")
        self._ranks = Ranks.of(rank, world_size, distributed, options.shuffle)
        self._ranks.resolve()  # an open choice is better refused now than in a worker
        supply = Supply.open(path, storage_options, FrameCache(parse_size(memory_cache)) if memory_cache else None)
        view = View(
            supply, columns, length_column=length_column, raw=raw, vocab=vocab, unseen_labels=unseen_labels, chars=chars
        )
        self._feed = Feed(view, options, transform, batch_transform)
        self._clock = EpochClock()
        self._chosen: int | None = None  # by the user's latest set_epoch, which Accelerate may overwrite
        view.warn_of_other_ids()

    @property
    def columns(self) -> list[str]:
        return list(self._feed.view.fields)

    @property
    def vocab(self) -> Mapping[str, Vocab]:
        """The vocabulary in use for each column of strings."""
        return self._feed.view.vocab

    @property
    def tokens_per_batch(self) -> float:
        """The mean over an epoch. Divide a summed loss by it, so that batches of short examples weigh no more."""
        return self._feed.tokens_per_batch(self._ranks.resolve()[1])

    def set_epoch(self, epoch: int) -> None:
        """Make every pass from now on this epoch, in persistent workers too."""
        self._set_epoch(epoch, self, None)

    def batches(self, collate: CollateFunction | None = None) -> "Batches":
        """The same epochs as ready batches, for `DataLoader(ds.batches(), batch_size=None)`."""
        return Batches(self, collate)

    def __len__(self) -> int:
        """This rank's examples in the next epoch."""
        feed, (rank, world) = self._feed, self._ranks.resolve()
        if not feed.options.budget:
            return feed.examples_per_rank(world)
        jobs = Epoch(feed.layout(world), self._clock.read().next, world).jobs(rank)
        return sum(int((job.pieces[:, 1] - job.pieces[:, 0]).sum()) for job in jobs)

    def __iter__(self) -> Iterator[Example]:
        use = "use Loader(ds) or DataLoader(ds.batches(), batch_size=None)"
        if self._feed.options.budget:
            option = "pack_to" if self._feed.options.pack_to else "max_tokens"
            raise UsageError(f"batches under {option} vary in size, so a DataLoader cannot form them: {use}")
        if self._feed.maker.batch_transform:
            raise UsageError(f"batch_transform would not run on batches that a DataLoader forms: {use}")
        return Pass(self._feed, self._clock, self._ranks.resolve(), None)

    def __getitem__(self, index: Any) -> Example:
        raise UsageError("a ShardDataset is iterated, not indexed: ShardReader(path)[i] reads one record")

    def __repr__(self) -> str:
        supply = self._feed.view.supply
        return f"<ShardDataset {supply.label!r}: {supply.examples:,} examples of {self.columns}>"

    def _set_epoch(self, epoch: int, source: object, collate: CollateFunction | None) -> None:
        epoch = whole_number("epoch", epoch, 0)
        chosen, self._chosen = self._chosen, epoch
        if prepared.is_calling():
            self._chosen = None
            self._ranks.resolve()  # refuses a second split here, where every rank comes, and not on rank 0 alone
            prepared.check_loader(source, self._feed.view.supply.examples, collate)
            if chosen not in (None, epoch):
                warnings.warn(
                    f"the dataset was set to epoch {chosen}, but Accelerate's prepared DataLoader sets it to {epoch}: "
                    "call set_epoch on that loader, not on the dataset",
                    ShardWarning,
                    stacklevel=3,
                )
        self._clock.set(epoch, hold=True)


class Batches(IterableDataset[Any]):
    """A ShardDataset's epochs as ready batches. It shares the dataset's epoch."""

    def __init__(self, dataset: ShardDataset, collate: CollateFunction | None) -> None:
        given: object = collate
        if given is Collate or not (given is None or callable(given)):
            raise UsageError(f"collate must be a Collate(...) or a function of a list of examples, not {collate!r}")
        self.dataset = dataset
        self.collate: CollateFunction = Collate() if collate is None else collate
        self.feed, self.clock, self.ranks = dataset._feed.for_collate(self.collate), dataset._clock, dataset._ranks
        len(self)  # count a budget's batches once, here, and not in every worker

    @property
    def tokens_per_batch(self) -> float:
        """The dataset's, but with this collate's `pad_to` counted against a token budget."""
        return self.feed.tokens_per_batch(self.ranks.resolve()[1])

    def set_epoch(self, epoch: int) -> None:
        self.dataset._set_epoch(epoch, self, self.collate)

    def __len__(self) -> int:
        return self.feed.steps(self.ranks.resolve()[1])

    def __iter__(self) -> Iterator[Any]:
        return Pass(self.feed, self.clock, self.ranks.resolve(), self.collate)
