"""Saved positions: what they hold, and how one from elsewhere is refused."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardio.errors import ShardWarning, UsageError

VERSION = 1  # of the state and of the planner: a change in the order of an epoch needs a new one


@dataclass
class Position:
    """How far an epoch has got: `steps` on `world` ranks, after the (ranks, steps) in `history`."""

    epoch: int
    world: int
    steps: int = 0
    history: list[tuple[int, int]] = field(default_factory=list)

    @property
    def planning_world(self) -> int:
        """The number of ranks on which the epoch began, which fixed its windows."""
        return self.history[0][0] if self.history else self.world

    @property
    def step(self) -> int:
        """The steps of this epoch so far, on whatever ranks."""
        return self.steps + sum(steps for _, steps in self.history)

    def on(self, world: int) -> "Position":
        """The same place, for a run on this many ranks."""
        stages = [stage for stage in (*self.history, (self.world, self.steps)) if stage[1]]
        if stages and stages[-1][0] == world:
            return Position(self.epoch, *stages[-1], stages[:-1])
        return Position(self.epoch, world, 0, stages)

    def save(self, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
        stages = [list(stage) for stage in (*self.history, (self.world, self.steps))]
        return {"version": VERSION, "epoch": self.epoch, "step": self.step, "stages": stages, "of": dict(fingerprint)}

    @classmethod
    def load(cls, state: Mapping[str, Any], fingerprint: Mapping[str, Any]) -> "Position":
        check_state(state, fingerprint)
        try:
            *history, last = stages = [(world, steps) for world, steps in state["stages"]]
            numbers = [state["epoch"], *(world - 1 for world, _ in stages), *(steps for _, steps in stages)]
            if any(type(n) is not int or n < 0 for n in numbers) or state["step"] != sum(steps for _, steps in stages):
                raise ValueError
        except (LookupError, TypeError, ValueError):
            raise UsageError("the position in this state is not one that state_dict() gave") from None
        return cls(state["epoch"], *last, history)


def check_state(state: Mapping[str, Any], fingerprint: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("of"), Mapping):
        raise UsageError(f"this is not a state that state_dict() gave: {state!r:.100}")
    if state.get("version") != VERSION:
        raise UsageError(f"the state has version {state.get('version')!r}, and this shardio reads version {VERSION}")
    saved = state["of"]
    differences = [
        f"{key} is {saved.get(key)!r} in the state and {fingerprint.get(key)!r} here"
        for key in {**saved, **fingerprint}
        if saved.get(key) != fingerprint.get(key)
    ]
    if differences:
        raise UsageError(f"the state was saved with other data or options: {'; '.join(differences)}")


def warn_of_lost_resume(loaded: int, epoch: int) -> None:
    warnings.warn(
        f"the resumed pass over epoch {loaded} was not finished, and this one is epoch {epoch}. "
        f"To go on from the loaded state after a peek, call set_epoch({loaded})",
        ShardWarning,
        stacklevel=4,
    )
