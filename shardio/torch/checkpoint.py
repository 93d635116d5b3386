"""Positions in an epoch, and the checkpoints that hold them.

Every key of a checkpoint is spelled out here, because a state that one release saved must load in every later one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardio.errors import UsageError
from shardio.plan.options import Batching, PadTo, PlanOptions, parse_pad_to
from shardio.plan.schedule import EpochPeriod
from shardio.read import ids
from shardio.read.columns import ColumnSet
from shardio.read.text import TokenText

_VERSION = 1  # This also versions the planner: a change in the order of an epoch needs a new number.
_VERSION_WITH_BATCHING = 2  # Only a state from an epoch whose batches have changed their size has this version.
_BATCHING_KEYS = ("batch_size", "max_tokens", "overlong", "pad_to")

# An identity is plain JSON with everything that the meaning of a position depends on.
Identity = dict[str, Any]


@dataclass
class Position:
    """How far an epoch has got: `steps` on `world_size` ranks, after the periods in `history`."""

    epoch: int
    world_size: int
    steps: int = 0
    history: tuple[EpochPeriod, ...] = ()

    @property
    def periods(self) -> tuple[EpochPeriod, ...]:
        """The history and the current period."""
        return (*self.history, EpochPeriod(self.world_size, self.steps))

    @property
    def total_steps(self) -> int:
        """The steps of this epoch so far, in all its periods."""
        return sum(period.steps for period in self.periods)

    def on_ranks(self, world_size: int) -> "Position":
        """Return the same place in the epoch, for a run on this many ranks."""
        periods = tuple(period for period in self.periods if period.steps)
        if periods and periods[-1].world_size == world_size and periods[-1].batching is None:
            return Position(self.epoch, world_size, periods[-1].steps, periods[:-1])
        return Position(self.epoch, world_size, 0, periods)


def dataset_identity(columns: ColumnSet, options: PlanOptions) -> Identity:
    """Return the identity of a `Loader`'s epochs."""
    return {
        "dataset": columns.source.key,
        "columns": sorted(columns.fields),
        "length_column": list(columns.length_columns) if len(columns.length_columns) > 1 else columns.length_column,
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
        "pad_to": _pad_to_as_json(options.pad_to),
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
    stages = [_period_as_json(period) for period in position.periods]
    version = _VERSION_WITH_BATCHING if any(period.batching for period in position.history) else _VERSION
    return {"version": version, "epoch": position.epoch, "step": position.total_steps, "stages": stages, "of": identity}


def load_position(state: Mapping[str, Any], identity: Identity, *, strict: bool = True) -> Position:
    """Return the position in a state from `save_position`, or refuse a state of other data or options.

    Unless it is `strict`, the state may have another size of batches.
    """
    _check_version(state, (_VERSION, _VERSION_WITH_BATCHING))
    saved = state["of"]
    differing = _differing_keys(saved, identity)
    # Split examples are planned as pieces, so they cannot be told from whole ones in the middle of an epoch.
    changes_pieces = "overlong" in differing and "split" in (saved.get("overlong"), identity.get("overlong"))
    if changes_pieces or not set(differing) <= set(_BATCHING_KEYS):
        raise _other_options_error(saved, identity)
    if differing and strict:
        raise _other_options_error(saved, identity, ". To go on with the new size of batches, give strict=False")
    try:
        *history, last = (_period_from_json(stage, saved, identity) for stage in state["stages"])
        position = Position(state["epoch"], last.world_size, last.steps, tuple(history))
        if last.batching:
            position = Position(state["epoch"], last.world_size, 0, (*history, last))
        periods = position.periods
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
    _check_version(state, (_VERSION,))
    if _differing_keys(state["of"], identity):
        raise _other_options_error(state["of"], identity)
    return state["epoch"], state["delivered"]


def _period_as_json(period: EpochPeriod) -> list[Any]:
    if period.batching is None:
        return [period.world_size, period.steps]
    batching = {
        "batch_size": period.batching.batch_size,
        "max_tokens": period.batching.max_tokens,
        "overlong": period.batching.overlong,
        "pad_to": _pad_to_as_json(period.batching.pad_to),
    }
    return [period.world_size, period.steps, batching]


def _period_from_json(stage: list[Any], saved: Identity, identity: Identity) -> EpochPeriod:
    """Read a period. One that names no size of batches has that of the `saved` identity."""
    entries: list[Any] = stage if len(stage) == 3 else [*stage, saved]
    world_size, steps, own = entries
    if all(dict(own).get(key) == identity.get(key) for key in _BATCHING_KEYS):
        return EpochPeriod(world_size, steps)
    batching = Batching(own["batch_size"], own["max_tokens"], own["overlong"], parse_pad_to(own["pad_to"]))
    if not PlanOptions(pack_to=identity["pack_to"], **batching._asdict()).defines_batches:
        raise ValueError("the period has no size of batches")
    return EpochPeriod(world_size, steps, batching)


def _pad_to_as_json(pad_to: PadTo) -> int | list[int] | None:
    return list(pad_to) if isinstance(pad_to, tuple) else pad_to


def _check_version(state: Mapping[str, Any], known: tuple[int, ...]) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("of"), Mapping):
        raise UsageError(f"this is not a state that state_dict() gave: {state!r:.100}")
    if state.get("version") not in known:
        versions = " and ".join(map(str, known))
        raise UsageError(f"the state has version {state.get('version')!r}, and this shardio reads version {versions}")


def _differing_keys(saved: Identity, identity: Identity) -> list[str]:
    return [key for key in {**saved, **identity} if saved.get(key) != identity.get(key)]


def _other_options_error(saved: Identity, identity: Identity, advice: str = "") -> UsageError:
    differences = [
        f"{key} is {saved.get(key)!r} in the state and {identity.get(key)!r} here"
        for key in _differing_keys(saved, identity)
    ]
    return UsageError(f"the state was saved with other data or options: {'; '.join(differences)}{advice}")
