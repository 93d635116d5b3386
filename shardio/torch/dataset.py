"""ShardDataset and its ready batches, and the iterator that each DataLoader worker runs over them."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, islice
from operator import length_hint
from typing import Any, cast

from torch.utils.data import IterableDataset, get_worker_info

from shardio.errors import ShardWarning, UsageError, name_list, parse_size, whole_number
from shardio.format.vocab import Vocab
from shardio.plan.options import Overlong, PlanOptions
from shardio.read import budget
from shardio.read.columns import ColumnSet, UnseenLabels, find_length_columns
from shardio.read.mixture import Mixture
from shardio.read.source import DataSource, TokenMeasure
from shardio.read.store import FrameCache, Store
from shardio.read.subset import Subset
from shardio.storage.interface import PathLike, StorageOptions
from shardio.torch import advice, checkpoint, frameworks
from shardio.torch.checkpoint import Position
from shardio.torch.collate import Collate
from shardio.torch.cursor import Cursor
from shardio.torch.example import Example
from shardio.torch.indexed import DEFAULT_CACHE_BYTES, IndexedDataset
from shardio.torch.pipeline import BatchPipeline
from shardio.torch.ranks import Rank, RankFinder
from shardio.torch.transform import BatchTransform, CollateFunction, Transform, seed_global_generators


class ShardDataset(IterableDataset[Example]):
    """An iterable dataset that shuffles and buckets stored examples, and shares them among ranks and workers.

    Each pass is the next epoch, until `set_epoch` is called. Give it to a `Loader`, which is the fastest way to load,
    or to a `DataLoader`.

    Args:
        path: A folder or a URL, a subset from `split`, `head` or `select`, or a mixture from `mix`.
        columns: The columns to read, in the order in which a batch unpacks. The default is all of them.
        batch_size: The examples in a batch. If a DataLoader forms the batches, give it the same number.
        max_tokens: A budget for a batch's rows times its padded width, in place of `batch_size`.
        pack_to: Pack whole examples side by side into rows of this length. `batch_size` then counts rows.
        overlong: What to do with an example over `max_tokens` or `pack_to`: raise an "error", or "truncate" it. Under
            `max_tokens` it can also come "alone" in a batch, and under `pack_to` it can be "split" over several rows.
        shuffle: False gives the stored order, with no buckets.
        bucket: Whether a batch holds examples of like length.
        window: About how many examples are shuffled and bucketed together.
        lanes: How many windows are read side by side. If it is given, the order does not depend on the number of ranks.
        seed: The seed of the order, and of the `rng` that transforms get.
        drop_last: Whether to leave out the examples that do not fill a whole step on all ranks.
        transform: A function of `(example, rng)` that returns the example. Draw random numbers from `rng`.
        batch_transform: A function of `(batch, rng)` that returns the batch. It runs after padding.
        vocab: Vocabularies by column, such as the training set's `.vocab`, in place of this dataset's own.
        unseen_labels: What to do with labels that `vocab` lacks: raise an error, or ignore them by making them -100.
        raw: Columns to keep as strings.
        chars: Add a column "chars" with the ids of this many characters of each token.
        length_column: The list column that lengths and buckets follow. The default is the tokens, else the first list.
            With several, buckets and `max_tokens` follow the longest of them, and a batch's lengths follow the first.
        distributed: Whether each rank reads its share (True) or everything (False). On several ranks, it must be given
            if `shuffle` is False.
        rank: This process's rank, in place of what torch.distributed or the environment says.
        world_size: The number of ranks, which goes with `rank`.
        memory_cache: Keep up to this many bytes of decompressed blocks, such as "2GB", for later epochs.
        storage_options: Options for the fsspec file system of a URL.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> from shardio import ShardDataset
        >>> for batch in DataLoader(ShardDataset("out/"), batch_size=24):
        ...     token, tag = batch["token"], batch["tag"]
    """

    def __init__(
        self,
        path: PathLike | Subset | Mixture,
        *,
        columns: str | Iterable[str] | None = None,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        pack_to: int | None = None,
        overlong: Overlong = "error",
        shuffle: bool = True,
        bucket: bool = True,
        window: int | None = None,
        lanes: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        transform: Transform | None = None,
        batch_transform: BatchTransform | None = None,
        vocab: Mapping[str, Vocab] | None = None,
        unseen_labels: UnseenLabels = "error",
        raw: str | Iterable[str] = (),
        chars: int | None = None,
        length_column: str | Iterable[str] | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        memory_cache: int | str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        options = PlanOptions(
            batch_size=batch_size,
            max_tokens=max_tokens,
            pack_to=pack_to,
            overlong=overlong,
            shuffle=bool(shuffle),
            bucket=bool(bucket),
            window=window,
            lanes=lanes,
            seed=seed,
            drop_last=bool(drop_last),
        )
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of (example, rng), not {transform!r}")
        if batch_transform is not None and not callable(batch_transform):
            raise UsageError(f"batch_transform must be a function of (batch, rng), not {batch_transform!r}")
        self._ranks = RankFinder.of(rank, world_size, distributed, options.shuffle)
        world_size = self._ranks.find().world_size  # A wrong setup is better refused now than in a worker.
        # Both are used twice, and either may be an iterator.
        columns, length_column = (None if names is None else name_list(names) for names in (columns, length_column))

        def find_tokens(store: Store) -> str | None:
            own = None if columns is None else [name for name in columns if name in store.columns]
            return next(iter(find_length_columns(store, own, length_column)), None)

        self._cache_bytes = parse_size(memory_cache) if memory_cache else None
        frame_cache = FrameCache(self._cache_bytes) if self._cache_bytes else None
        source = DataSource.open(path, storage_options, frame_cache, TokenMeasure(find_tokens, options.truncate_at))
        column_set = ColumnSet(
            source, columns, length_column=length_column, raw=raw, vocab=vocab, unseen_labels=unseen_labels, chars=chars
        )
        self._pipeline = BatchPipeline(column_set, options, transform, batch_transform)
        self._cursor = Cursor()
        self._users_epoch: int | None = None  # Accelerate may overwrite the epoch that the user set.
        self._has_warned_of_batch_size = False
        column_set.warn_of_other_ids()
        if options.truncate_at:
            budget.warn_of_truncation(column_set, options.truncate_at)
        if options.max_tokens:
            budget.warn_of_unbounded_columns(column_set, options)
        if options.split_at:
            budget.warn_of_split_prompts(column_set, options.split_at)
        advice.warn_of_token_shares(source)
        advice.warn_of_repeats(self._pipeline, world_size)

    @property
    def columns(self) -> list[str]:
        """The names of the columns, in order."""
        return list(self._pipeline.columns.fields)

    @property
    def vocab(self) -> Mapping[str, Vocab]:
        """The vocabulary in use for each column of strings."""
        return self._pipeline.columns.vocab

    @property
    def tokens_per_batch(self) -> float:
        """The mean over an epoch. Divide a summed loss by it, so that the tokens of small batches weigh no more."""
        return self._pipeline.tokens_per_batch(self._ranks.find().world_size)

    def set_epoch(self, epoch: int) -> None:
        """Use this epoch's order for all later passes, until `set_epoch` is called again.

        Args:
            epoch: The epoch, counted from 0. Persistent workers get it too.
        """
        self._set_epoch(epoch, self, None)

    def batches(self, collate: CollateFunction | None = None) -> "Batches":
        """Deliver the same epochs as ready batches. The dataset needs `batch_size` or `max_tokens` for this.

        Args:
            collate: A `Collate`, or any function of a list of examples. The default is `Collate()`.

        Returns:
            A dataset for `DataLoader(ds.batches(), batch_size=None)`.
        """
        return Batches(self, collate)

    def indexed(self) -> IndexedDataset:
        """Give the same examples as a map-style dataset, for `DataLoader(shuffle=True)`, samplers and `Subset`.

        It keeps the latest decoded blocks, up to `memory_cache` or else 128 MiB. Random access to more data than that
        is slow, since each example then costs the decoding of its block.

        Returns:
            A dataset with all the examples in stored order, whatever `shuffle` and the rank are.
        """
        self._refuse_batch_options()
        return IndexedDataset(self._pipeline, self._cursor, self._cache_bytes or DEFAULT_CACHE_BYTES)

    def __len__(self) -> int:
        """Return the number of examples that this rank gets in the next epoch."""
        advice.warn_of_shuffled_predictions(self._pipeline.options)  # The Trainer calls len() in the main process.
        pipeline, (rank, world_size) = self._pipeline, self._ranks.find()
        if not pipeline.options.budget:
            return _examples_per_rank(pipeline, world_size)
        schedule = pipeline.schedule(Position(self._cursor.next_epoch, world_size))
        return sum(int(task.sizes.sum()) for task in schedule.tasks(rank))

    def __iter__(self) -> Iterator[Example]:
        self._refuse_batch_options()
        self._check_data_loader()
        return _WorkerShare(self._pipeline, self._cursor, self._ranks.find_for_pass(), collate=None).iterator()

    def __getitem__(self, index: Any) -> Example:
        raise UsageError(
            "a ShardDataset is iterated, not indexed: ds.indexed() is a map-style dataset, and ShardReader(path)[i] "
            "reads one record"
        )

    def __getstate__(self) -> dict[str, Any]:
        self._check_data_loader()  # A DataLoader pickles its dataset for each worker that it spawns.
        return vars(self)

    def __repr__(self) -> str:
        source, options = self._pipeline.columns.source, self._pipeline.options
        changed = "".join(
            f", {name}={value!r}" for name, value in vars(options).items() if value != getattr(PlanOptions, name)
        )
        return f"<ShardDataset {source.label!r}: {source.examples:,} examples of {self.columns}{changed}>"

    def _refuse_batch_options(self) -> None:
        """Refuse to deliver single examples if some option needs the dataset to form the batches."""
        pipeline = self._pipeline
        remedy = "use Loader(ds) or DataLoader(ds.batches(), batch_size=None)"
        if frameworks.is_called_by_trainer():
            remedy = "return Loader(ds) from the Trainer's get_train_dataloader (see docs/distributed.md)"
        if pipeline.options.budget:
            option = "pack_to" if pipeline.options.pack_to else "max_tokens"
            raise UsageError(f"batches under {option} vary in size, so a DataLoader cannot form them: {remedy}")
        if pipeline.batch_transform:
            raise UsageError(f"batch_transform would not run on batches that a DataLoader forms: {remedy}")

    def _check_data_loader(self) -> None:
        """If a DataLoader over this dataset is starting, warn once, and in the main process, of a poor batch size."""
        loader = None if self._has_warned_of_batch_size or get_worker_info() else frameworks.starting_data_loader()
        if loader is not None and loader.dataset is self:
            self._has_warned_of_batch_size = advice.warn_of_unknown_batch_size(self, self._pipeline.options, loader)

    def _set_epoch(self, epoch: int, called_on: object, collate: CollateFunction | None) -> None:
        epoch = whole_number("epoch", epoch, 0)
        earlier, self._users_epoch = self._users_epoch, epoch
        if frameworks.is_called_by_accelerate():
            self._users_epoch = None
            self._ranks.find()  # Every rank comes here, so this refuses a second split on all of them.
            frameworks.check_prepared_loader(called_on, self._pipeline.columns.source.examples, collate)
            if earlier not in (None, epoch):
                warnings.warn(
                    f"the dataset was set to epoch {earlier}, but Accelerate's prepared DataLoader sets it to {epoch}: "
                    "call set_epoch on that loader, not on the dataset",
                    ShardWarning,
                    stacklevel=3,
                )
        self._cursor.set_epoch(epoch)


class Batches(IterableDataset[Any]):
    """The epochs of a `ShardDataset` as ready batches. It shares the dataset's epoch.

    `ShardDataset.batches` returns one.

    Args:
        dataset: A dataset with `batch_size` or `max_tokens`.
        collate: A `Collate`, any function of a list of examples, or None for `Collate()`.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> from shardio import ShardDataset
        >>> batches = ShardDataset("out/", max_tokens=512).batches()
        >>> len(list(DataLoader(batches, batch_size=None))) == len(batches)
        True
    """

    def __init__(self, dataset: ShardDataset, collate: CollateFunction | None) -> None:
        given: object = collate
        if given is Collate or not (given is None or callable(given)):
            raise UsageError(f"collate must be a Collate(...) or a function of a list of examples, not {collate!r}")
        self.dataset = dataset
        self.collate: CollateFunction = Collate() if collate is None else collate
        self._pipeline = dataset._pipeline.for_collate(self.collate)
        # Planning under a token budget reads every length, so it is done once, here, and not in every worker.
        self._pipeline.layout(dataset._ranks.find().world_size)
        advice.warn_of_model_inputs(self._pipeline, self.collate)

    def __repr__(self) -> str:
        return f"<Batches of {self.dataset!r}, with {self.collate!r}>"

    @property
    def tokens_per_batch(self) -> float:
        """The dataset's `tokens_per_batch`, but with the collate function's `pad_to` counted against a token budget."""
        return self._pipeline.tokens_per_batch(self.dataset._ranks.find().world_size)

    def set_epoch(self, epoch: int) -> None:
        """Set the dataset's epoch.

        Args:
            epoch: The epoch, counted from 0.
        """
        self.dataset._set_epoch(epoch, self, self.collate)

    def __len__(self) -> int:
        """Return the number of batches in an epoch, which is the same on all ranks."""
        advice.warn_of_shuffled_predictions(self._pipeline.options)
        return self._pipeline.count_steps(Position(0, self.dataset._ranks.find().world_size))

    def __iter__(self) -> Iterator[Any]:
        share = _WorkerShare(self._pipeline, self.dataset._cursor, self.dataset._ranks.find_for_pass(), self.collate)
        return share.iterator()


class WorkerIterator(chain[Any]):
    """The iterator of one DataLoader worker. It is a `chain`, so that no Python code runs to deliver an example."""

    _share: "_WorkerShare"

    def state_dict(self) -> dict[str, Any]:
        """Return this worker's position, for torchdata's StatefulDataLoader."""
        return self._share.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from this worker's saved position. Nothing may have been delivered yet."""
        self._share.load(state)


class _WorkerShare:
    """One DataLoader worker's share of a pass. With a collate function its items are batches, and otherwise examples.

    The planned batches go to the workers in turn, which is also how the DataLoader collects them. The share takes its
    epoch at once, but reads nothing until the first item is asked for, because a state may be loaded in between.
    """

    def __init__(self, pipeline: BatchPipeline, cursor: Cursor, rank: Rank, collate: CollateFunction | None) -> None:
        self._pipeline = pipeline
        self._cursor = cursor
        self._rank, self._world_size = rank
        self._collate = collate
        worker = get_worker_info()
        self._worker, self._workers = (worker.id, worker.num_workers) if worker else (0, 1)
        self._pass = cursor.begin(self._world_size, pipeline.count_steps, is_shuffled=pipeline.options.shuffle)
        cursor.close(self._pass)  # The share counts its own items, so the cursor need not follow it.
        self._latest_items: Iterator[Any] = iter(())
        self._handed_out = 0  # This counts all of the latest items, even those that are not delivered yet.

    def iterator(self) -> WorkerIterator:
        iterator = cast(WorkerIterator, WorkerIterator.from_iterable(self._items_left()))
        iterator._share = self
        return iterator

    def save(self) -> dict[str, Any]:
        delivered = self._handed_out - length_hint(self._latest_items)
        return checkpoint.save_worker_position(self._pass.position.epoch, delivered, self._identity)

    def load(self, state: Mapping[str, Any]) -> None:
        if self._handed_out:
            raise UsageError("a state can only be loaded into an iterator that has not delivered anything")
        epoch, self._handed_out = checkpoint.load_worker_position(state, self._identity)
        self._cursor.change_epoch(self._pass, epoch)
        if self._handed_out >= self._count_items():  # No item may ever be asked for.
            self._cursor.finish(self._pass)

    def _items_left(self) -> Iterator[Iterator[Any]]:
        """Yield the items that are left, a few at a time."""
        total = self._count_items()
        if self._handed_out >= total:
            self._cursor.finish(self._pass)
            return
        try:
            for items in self._read_steps():
                if self._handed_out + len(items) == total:
                    # A caller that trusts len() never asks for the StopIteration, so the pass ends with its last item.
                    yield self._hand_out(items[:-1])
                    self._cursor.finish(self._pass)
                    yield self._hand_out(items[-1:])
                else:
                    yield self._hand_out(items)
        except GeneratorExit:
            if get_worker_info() and not frameworks.is_called_by_fetcher():  # The DataLoader has been started again.
                self._cursor.withdraw(self._pass)
            raise

    @cached_property
    def _identity(self) -> checkpoint.Identity:
        dataset = checkpoint.dataset_identity(self._pipeline.columns, self._pipeline.options)
        return checkpoint.worker_identity(dataset, self._world_size, self._workers, self._collate is not None)

    def _hand_out(self, items: list[Any]) -> Iterator[Any]:
        self._handed_out += len(items)
        self._latest_items = iter(items)
        return self._latest_items

    def _own_steps(self) -> range:
        options, steps = self._pipeline.options, self._pipeline.count_steps(self._pass.position)
        if not options.shuffle and not options.defines_batches:
            # The DataLoader takes batches of an unknown size from its workers in turn, so only one can keep the order.
            return range(steps if self._worker == 0 else 0)
        return range(self._worker, steps, self._workers)

    def _count_items(self) -> int:
        steps = self._own_steps()
        if self._collate:
            return len(steps)
        batch_size = self._pipeline.options.planned_batch_size
        epoch_steps = self._pipeline.count_steps(self._pass.position)
        last_step_shortfall = epoch_steps * batch_size - _examples_per_rank(self._pipeline, self._world_size)
        return len(steps) * batch_size - (last_step_shortfall if epoch_steps - 1 in steps else 0)

    def _read_steps(self) -> Iterator[list[Any]]:
        """Yield the items of each step that is left."""
        pipeline, position = self._pipeline, self._pass.position
        if get_worker_info():
            seed_global_generators(pipeline.options.seed, position.epoch, self._rank, self._worker)
        steps_done, items_done = divmod(self._handed_out, 1 if self._collate else pipeline.options.planned_batch_size)
        steps = self._own_steps()[steps_done:]
        schedule = pipeline.schedule(position)
        tasks = schedule.tasks(self._rank, steps.start, steps.step, even_examples=self._collate is None)
        if self._collate:
            for group in pipeline.batches(schedule, tasks, self._collate):
                for batch in group.items:
                    yield [batch]
        else:
            examples = self._join_last_step(pipeline.examples(schedule, tasks), len(steps))
            yield next(examples)[items_done:]
            yield from examples

    def _join_last_step(self, batches: Iterator[list[Example]], steps: int) -> Iterator[list[Example]]:
        """Yield one list of examples for each step. An even share of the last step may come in several parts."""
        yield from islice(batches, steps - 1)
        parts = list(batches)
        last = list(chain.from_iterable(parts))
        names = self._pipeline.columns.length_columns

        def length(example: Example) -> int:
            return max((len(example[name]) for name in names if isinstance(example.get(name), list)), default=0)

        if len(parts) > 1 and self._pipeline.options.sorts_rows:
            last.sort(key=length, reverse=True)
        yield last


def _warn_before_fork() -> None:
    """Let the dataset of a DataLoader that is forking its workers warn in the main process."""
    loader = frameworks.starting_data_loader()
    if loader is not None and isinstance(loader.dataset, ShardDataset):
        loader.dataset._check_data_loader()


os.register_at_fork(before=_warn_before_fork)


def _examples_per_rank(pipeline: BatchPipeline, world_size: int) -> int:
    """Return how many examples each rank gets, if there is no token budget and a DataLoader forms the batches."""
    if pipeline.options.drop_last:
        return pipeline.count_steps(Position(0, world_size)) * pipeline.options.planned_batch_size
    return -(-pipeline.columns.source.examples // world_size)
