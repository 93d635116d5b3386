"""Finds this process's rank. That is done at each pass, since a dataset is often built before the process group."""

import os
import warnings
from dataclasses import dataclass
from multiprocessing import context
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardio.errors import ShardWarning, UsageError, whole_number
from shardio.torch.frameworks import refuse_second_split


class Rank(NamedTuple):
    """A process's rank, and the number of ranks that share the data."""

    rank: int
    world_size: int


_ALONE = Rank(0, 1)


@dataclass(frozen=True)
class RankFinder:
    """Looks for the rank in the user's arguments, then in the process group, and then in the environment."""

    given: Rank | None  # The rank that follows from the user's arguments.
    needs_choice: bool = False  # Whether this is evaluation data of which the user has not said whether to split it.
    # The rank of the parent, in a spawned worker, which cannot see its parent's process group.
    inherited: Rank | None = None

    @classmethod
    def of(cls, rank: int | None, world_size: int | None, distributed: bool | None, shuffle: bool) -> "RankFinder":
        """Check the user's arguments of these names."""
        if rank is None and world_size is None:
            return cls(_ALONE if distributed is False else None, needs_choice=distributed is None and not shuffle)
        if world_size is None or (rank is None and world_size != 1):
            raise UsageError("give rank and world_size together")
        if distributed is False and world_size != 1:
            raise UsageError("distributed=False reads all the data, so it cannot go with a world_size")
        return cls(_checked(rank or 0, world_size))

    def find(self) -> Rank:
        """Return the rank, or refuse a setup in which the ranks would not read what the user means them to."""
        found = self._look_up() or _ALONE
        refuse_second_split(found.world_size)
        if found.world_size > 1 and self.needs_choice:
            raise UsageError(
                f"this is rank {found.rank} of {found.world_size} and shuffle=False, so say what each rank should "
                "read: distributed=True for its share (then sum the metrics over the ranks), distributed=False for "
                "everything"
            )
        return found

    def find_for_pass(self) -> Rank:
        """Like `find`, but warn of SLURM tasks that have no rank. Before a pass, a process group may yet be made."""
        if self._look_up() is None:
            _warn_of_slurm_tasks()
        return self.find()

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:  # Such a pickle may be opened by another rank.
            return RankFinder, (self.given, self.needs_choice)
        # A spawned worker cannot see its parent's call stack either.
        refuse_second_split((self._look_up() or _ALONE).world_size)
        return RankFinder, (self.given, self.needs_choice, _from_process_group() or self.inherited)

    def _look_up(self) -> Rank | None:
        return self.given or _from_process_group() or self.inherited or _from_environment()


def _from_process_group() -> Rank | None:
    return Rank(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def _from_environment() -> Rank | None:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank or not world_size:
        return None
    try:
        return _checked(int(rank), int(world_size))
    except ValueError:
        raise UsageError(f"the environment has RANK={rank} and WORLD_SIZE={world_size}, which name no rank") from None


def _warn_of_slurm_tasks() -> None:
    """Warn if this is one of several SLURM tasks. They may be independent runs, so their numbers are not used."""
    task, tasks = os.environ.get("SLURM_PROCID"), os.environ.get("SLURM_NTASKS", "")
    worker = get_worker_info()
    if task and tasks.isdecimal() and int(tasks) > 1 and (worker is None or worker.id == 0):
        warnings.warn(
            f"this is SLURM task {task} of {tasks}, but there is no process group, and RANK and WORLD_SIZE are not "
            "set, so each task reads all the data. To divide it, call torch.distributed.init_process_group first, or "
            "give rank and world_size from SLURM_PROCID and SLURM_NTASKS. For independent runs, give distributed=False",
            ShardWarning,
            stacklevel=4,
        )


def _checked(rank: int, world_size: int) -> Rank:
    rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size)
    if rank >= world_size:
        raise UsageError(f"rank must be below world_size, but they are {rank} and {world_size}")
    return Rank(rank, world_size)
