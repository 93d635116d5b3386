"""One worker's pass over a dataset in a DataLoader."""

import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain, islice
from typing import Any

from torch.utils.data import get_worker_info

from shardio.errors import ShardWarning
from shardio.plan.epoch import Epoch
from shardio.torch.clock import EpochClock
from shardio.torch.example import Example
from shardio.torch.feed import Feed
from shardio.torch.state import VERSION, check_state
from shardio.torch.transform import CollateFunction, seed_globals


def begin_epoch(clock: EpochClock, world: int, shuffle: bool) -> int:
    epoch, after_abandoned = clock.begin()
    # Stored order is the same in every epoch, so a framework's sanity check on a few batches does no harm.
    if after_abandoned and world > 1 and shuffle:
        warnings.warn(
            f"the last pass was not finished, and this one is epoch {epoch}. If only some ranks stopped early or "
            "peeked, they now shuffle differently from the rest: call set_epoch(n) before each pass",
            ShardWarning,
            stacklevel=3,
        )
    return epoch


class Pass(Iterator[Any]):
    """Delivers batches if it has a `collate`, else examples.

    It takes its epoch at once, as every worker must, but reads nothing before the first item is asked for:
    torchdata's StatefulDataLoader loads a state in between.
    """

    def __init__(self, feed: Feed, clock: EpochClock, ranks: tuple[int, int], collate: CollateFunction | None) -> None:
        self._feed, self._clock, self._collate = feed, clock, collate
        self._rank, self._world = ranks
        info = get_worker_info()
        self._worker, self._workers = (info.id, info.num_workers) if info else (0, 1)
        self._epoch = begin_epoch(clock, self._world, feed.options.shuffle)
        self._items: Iterator[Any] | None = None
        self._delivered = self._total = 0

    def __next__(self) -> Any:
        if self._items is None:
            self._items = self._start()
        item = next(self._items)
        self._delivered += 1
        if self._delivered == self._total:  # not on StopIteration, which a caller that trusts len() never asks for
            self._clock.finish()
        return item

    def state_dict(self) -> dict[str, Any]:
        return {"version": VERSION, "epoch": self._epoch, "delivered": self._delivered, "of": self._fingerprint.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self._fingerprint)
        self._epoch, self._delivered = state["epoch"], state["delivered"]
        self._clock.continue_after(self._epoch)
        self._items = self._start()

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        unit = "examples" if self._collate is None else "batches"
        return {**self._feed.fingerprint(), "world_size": self._world, "workers": self._workers, "delivers": unit}

    def _start(self) -> Iterator[Any]:
        feed, options, steps = self._feed, self._feed.options, self._feed.steps(self._world)
        first, every = self._worker, self._workers
        if get_worker_info():
            seed_globals(options.seed, self._epoch, self._rank, self._worker)
        if not options.shuffle and not options.knows_batches:
            # The DataLoader takes batches of an unknown size from its workers in turn, so only one can keep the order.
            first, every = steps if first else 0, 1
        mine, unit = range(first, steps, every), 1 if self._collate else options.run
        self._total = len(mine) * unit
        if not self._collate and steps - 1 in mine:
            self._total -= steps * unit - feed.examples_per_rank(self._world)
        if self._delivered >= self._total:
            self._clock.finish()
            return iter(())

        epoch = Epoch(feed.layout(self._world), self._epoch, self._world)
        skipped, within = divmod(self._delivered, unit)
        jobs = epoch.jobs(self._rank, mine[skipped], every, pooled=self._collate is None)
        if self._collate:
            return (next(batches) for batches, *_ in feed.batches(epoch, jobs, self._collate))
        runs = self._whole_runs(feed.examples(epoch, jobs), len(mine) - skipped)
        return islice(chain.from_iterable(runs), within, None)

    def _whole_runs(self, runs: Iterator[list[Example]], count: int) -> Iterator[list[Example]]:
        """The pooled last step may come in pieces. Join them into one run, like any other."""
        yield from islice(runs, count - 1)
        pieces = list(runs)
        last = list(chain.from_iterable(pieces))
        main = self._feed.view.length_column
        if len(pieces) > 1 and self._feed.options.sorts_rows and main is not None:
            last.sort(key=lambda example: -len(example[main]) if isinstance(example.get(main), list) else 0)
        yield last
