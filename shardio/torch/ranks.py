"""Which rank this is, of how many. Found late, since a dataset is often built before the process group."""

import os
from dataclasses import dataclass
from multiprocessing import context
from typing import Any

import torch.distributed as dist

from shardio.errors import UsageError, whole_number
from shardio.torch.prepared import refuse_second_split


@dataclass(frozen=True)
class Ranks:
    given: tuple[int, int] | None
    must_choose: bool  # evaluation data, of which the user has not said whether to split it
    inherited: tuple[int, int] | None = None

    @classmethod
    def of(cls, rank: int | None, world_size: int | None, distributed: bool | None, shuffle: bool) -> "Ranks":
        if rank is None and world_size is None:
            return cls((0, 1) if distributed is False else None, distributed is None and not shuffle)
        if world_size is None or (rank is None and world_size != 1):
            raise UsageError("give rank and world_size together")
        if distributed is False and world_size != 1:
            raise UsageError("distributed=False reads all the data, so it cannot go with a world_size")
        return cls(_checked(rank or 0, world_size), False)

    def resolve(self) -> tuple[int, int]:
        rank, world = self._find()
        refuse_second_split(world)
        if world > 1 and self.must_choose:
            raise UsageError(
                f"this is rank {rank} of {world} and shuffle=False, so say what each rank should read: "
                "distributed=True for its share (then sum the metrics over the ranks), distributed=False for everything"
            )
        return rank, world

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker cannot see its parent's process group. Any other pickle may be opened by another rank.
        starting = context.get_spawning_popen() is not None
        if starting:  # nor its parent's call stack
            refuse_second_split(self._find()[1])
        return Ranks, (self.given, self.must_choose, (_process_group() or self.inherited) if starting else None)

    def _find(self) -> tuple[int, int]:
        return self.given or _process_group() or self.inherited or _environment()


def _process_group() -> tuple[int, int] | None:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def _environment() -> tuple[int, int]:
    rank, world = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank or not world:
        return 0, 1
    try:
        return _checked(int(rank), int(world))
    except ValueError:
        raise UsageError(f"the environment has RANK={rank} and WORLD_SIZE={world}, which name no rank") from None


def _checked(rank: int, world: int) -> tuple[int, int]:
    rank, world = whole_number("rank", rank, 0), whole_number("world_size", world)
    if rank >= world:
        raise UsageError(f"rank must be below world_size, but they are {rank} and {world}")
    return rank, world
