"""Positions in an epoch, and the checkpoints that hold them.

Every key of a checkpoint is spelled out here, because a state that one release saved must load in every later one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardio.errors import UsageError
from shardio.plan.options import PlanOptions
from shardio.plan.schedule import RankPeriod
from shardio.read import ids
from shardio.read.columns import ColumnSet
from shardio.read.text import TokenText

_VERSION = 1  # This also versions the planner: a change in the order of an epoch needs a new number.

# An identity is plain JSON with everything that the meaning of a position depends on.
Identity = dict[str, Any]


@dataclass
class Position:
    """How far an epoch has got: `steps` on `world_size` ranks, after the periods in `history`."""

    epoch: int
    world_size: int
    steps: int = 0
    history: tuple[RankPeriod, ...] = ()

    @property
    def periods(self) -> tuple[RankPeriod, ...]:
        """The history and the current period."""
        return (*self.history, RankPeriod(self.world_size, self.steps))

    @property
    def total_steps(self) -> int:
        """The steps of this epoch so far, on whatever number of ranks."""
        return sum(period.steps for period in self.periods)

    def on_ranks(self, world_size: int) -> "Position":
        """Return the same place in the epoch, for a run on this many ranks."""
        periods = tuple(period for period in self.periods if period.steps)
        if periods and periods[-1].world_size == world_size:
            return Position(self.epoch, world_size, periods[-1].steps, periods[:-1])
        return Position(self.epoch, world_size, 0, periods)


def dataset_identity(columns: ColumnSet, options: PlanOptions) -> Identity:
    """Return the identity of a `Loader`'s epochs."""
    return {
        "dataset": columns.source.key,
        "columns": sorted(columns.fields),
        "length_column": columns.length_column,
        "vocab": {name: ids.vocab_digest(vocab) for name, vocab in columns.changed_vocabs().items()},
        "batch_size": options.batch_size,
        "max_tokens": options.max_tokens,
        "overlong": options.overlong,
        "shuffle": options.shuffle,
        "bucket": options.bucket,
        "window": options.window,
        "lanes": options.lanes,
        "seed": options.seed,
        "drop_last": options.drop_last,
        "pack_to": options.pack_to,
        "pad_to": list(options.pad_to) if isinstance(options.pad_to, tuple) else options.pad_to,
    }


def worker_identity(dataset: Identity, world_size: int, workers: int, delivers_batches: bool) -> Identity:
    """Return the identity of one DataLoader worker's share of a dataset's epochs."""
    unit = "batches" if delivers_batches else "examples"
    return {**dataset, "world_size": world_size, "workers": workers, "delivers": unit}


def text_identity(text: TokenText) -> Identity:
    """Return the identity of the ids that a `TokenStream` reads."""
    name = text.column.name
    is_changed = ids.changed_vocabs(text.store, text.given)
    return {
        "dataset": text.store.manifest.digest,
        "subset": text.data.subset.key,
        "column": name,
        "vocab": ids.vocab_digest(text.given[name]) if is_changed else None,
    }


def stream_identity(text: Identity, lanes: int, bptt: int) -> Identity:
    """Return the identity of a `TokenStream`'s epochs."""
    return {**text, "batch_size * world_size": lanes, "bptt": bptt}


def save_position(position: Position, identity: Identity) -> dict[str, Any]:
    """Return the state of a `Loader` or a `TokenStream`."""
    periods = [[period.world_size, period.steps] for period in position.periods]
    step = sum(steps for _, steps in periods)
    return {"version": _VERSION, "epoch": position.epoch, "step": step, "stages": periods, "of": identity}


def load_position(state: Mapping[str, Any], identity: Identity) -> Position:
    """Return the position in a state from `save_position`, or refuse a state of other data or options."""
    _check_identity(state, identity)
    try:
        periods = [RankPeriod(world_size, steps) for world_size, steps in state["stages"]]
        position = Position(state["epoch"], periods[-1].world_size, periods[-1].steps, tuple(periods[:-1]))
        counts = [position.epoch, *(period.world_size - 1 for period in periods), *(period.steps for period in periods)]
        is_valid = all(type(count) is int and count >= 0 for count in counts) and state["step"] == position.total_steps
    except (LookupError, TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise UsageError("the position in this state is not one that state_dict() gave")
    return position


def save_worker_position(epoch: int, delivered: int, identity: Identity) -> dict[str, Any]:
    """Return the state that torchdata's StatefulDataLoader keeps for each worker."""
    return {"version": _VERSION, "epoch": epoch, "delivered": delivered, "of": dict(identity)}


def load_worker_position(state: Mapping[str, Any], identity: Identity) -> tuple[int, int]:
    """Return the epoch and the number of items delivered, from a state that `save_worker_position` gave."""
    _check_identity(state, identity)
    return state["epoch"], state["delivered"]


def _check_identity(state: Mapping[str, Any], identity: Identity) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("of"), Mapping):
        raise UsageError(f"this is not a state that state_dict() gave: {state!r:.100}")
    if state.get("version") != _VERSION:
        raise UsageError(f"the state has version {state.get('version')!r}, and this shardio reads version {_VERSION}")
    saved = state["of"]
    differences = [
        f"{key} is {saved.get(key)!r} in the state and {identity.get(key)!r} here"
        for key in {**saved, **identity}
        if saved.get(key) != identity.get(key)
    ]
    if differences:
        raise UsageError(f"the state was saved with other data or options: {'; '.join(differences)}")
