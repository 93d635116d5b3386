"""The schedule on its own: lengths go in, and batches of positions come out, with no files and no torch."""

from itertools import chain

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio.kernels import ranges
from shardio.plan.layout import EpochLayout, LengthIndex
from shardio.plan.options import PlanOptions
from shardio.plan.schedule import EpochPeriod, EpochSchedule

BLOCK = 7


class Data:
    """Examples of these lengths, in blocks of `BLOCK`."""

    def __init__(self, lengths):
        self.lengths = np.array(lengths, np.int64)
        self.starts = np.arange(0, len(lengths), BLOCK)
        self.sizes = np.minimum(len(lengths) - self.starts, BLOCK)

    def positions(self, blocks):
        return ranges(self.starts[blocks], self.sizes[blocks])

    def schedule(self, options, world_size, epoch=0, history=()):
        index = LengthIndex(self.sizes, self.sizes, int(self.lengths.sum()), lambda b: self.lengths[self.positions(b)])
        layout = EpochLayout(index, options, history[0].world_size if history else world_size)
        return EpochSchedule(layout, epoch, world_size, history)

    def batches(self, schedule, rank, start=0, every=1, **options):
        """Returns a reader's batches in turn, each as its positions and whether it is a filler."""
        by_turn, first_turns = {}, []
        for task in schedule.tasks(rank, start, every, **options):
            first_turns.append(task.turns[0])
            selection = schedule.select(task, schedule.read_lengths(task))
            positions = self.positions(task.blocks)[selection.rows]
            assert selection.lengths.tolist() == self.lengths[positions].tolist()
            for turn, batch in zip(task.turns, np.split(positions, task.sizes.cumsum()[:-1]), strict=True):
                by_turn[turn] = batch.tolist(), task.is_filler
        assert first_turns == sorted(first_turns) and sorted(by_turn) == list(range(len(by_turn)))
        return [by_turn[turn] for turn in sorted(by_turn)]


def real(batches):
    return sorted(position for positions, is_filler in batches if not is_filler for position in positions)


data = st.lists(st.integers(0, 20), min_size=1, max_size=150).map(Data)
sizes = st.sampled_from([{"batch_size": 1}, {"batch_size": 4}, {"max_tokens": 40}, {"batch_size": 2, "pack_to": 24}])
options = st.builds(
    lambda size, **others: PlanOptions(**size, **others),
    sizes,
    shuffle=st.booleans(),
    bucket=st.booleans(),
    window=st.sampled_from([None, 8, 30]),
    lanes=st.sampled_from([None, 3]),
    seed=st.integers(0, 3),
)
world_sizes = st.integers(1, 5)


def test_a_small_epoch_in_stored_order():
    ten = Data([3] * 10)
    schedule = ten.schedule(PlanOptions(batch_size=4, shuffle=False), world_size=2)
    assert schedule.steps == 2
    assert ten.batches(schedule, rank=0) == [([0, 1, 2, 3], False), ([8], False)]
    assert ten.batches(schedule, rank=1) == [([4, 5, 6, 7], False), ([9], False)]


@settings(max_examples=150)
@given(data, options, world_sizes, st.integers(0, 2))
def test_the_ranks_take_equal_steps_and_get_each_example_once(data, options, world_size, epoch):
    schedule = data.schedule(options, world_size, epoch)
    ranks = [data.batches(schedule, rank) for rank in range(world_size)]
    assert {len(batches) for batches in ranks} == {schedule.steps}
    assert real(chain(*ranks)) == list(range(len(data.lengths)))


@settings(max_examples=150)
@given(data, options, world_sizes, st.integers(0, 12), st.integers(1, 4))
def test_a_reader_can_begin_at_any_step_and_take_every_nth(data, options, world_size, start, every):
    schedule = data.schedule(options, world_size)
    rank = world_size - 1
    assert data.batches(schedule, rank, start, every) == data.batches(schedule, rank)[start::every]


@settings(max_examples=150)
@given(data, options, st.lists(st.tuples(world_sizes, st.integers(1, 6)), min_size=1, max_size=3), world_sizes)
def test_periods_on_other_ranks_add_up_to_the_epoch(data, options, periods, last_world_size):
    history, delivered = [], []
    for world_size, steps in [*periods, (last_world_size, 10**6)]:
        schedule = data.schedule(options, world_size, history=history)
        for rank in range(world_size):
            delivered += data.batches(schedule, rank)[:steps]
        history.append(EpochPeriod(world_size, min(steps, schedule.steps)))
    assert real(delivered) == list(range(len(data.lengths)))


@settings(max_examples=100)
@given(data, st.integers(1, 5), world_sizes)
def test_even_examples_gives_all_ranks_equally_many(data, batch_size, world_size):
    schedule = data.schedule(PlanOptions(batch_size=batch_size, window=10), world_size)
    ranks = [data.batches(schedule, rank, even_examples=True) for rank in range(world_size)]
    assert {sum(len(positions) for positions, _ in batches) for batches in ranks} == {
        -(-len(data.lengths) // world_size)
    }
    assert real(chain(*ranks)) == list(range(len(data.lengths)))
