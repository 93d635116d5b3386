import multiprocessing
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from shardio import Loader, ShardDataset
from tests.loading.draws import draw
from tests.support import sentences, write

multiprocessing.set_forkserver_preload(["shardio.torch.dataset"])  # or each worker would import torch again


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("seeding") / "data", sentences(40))


def dataset(path, **options):
    return ShardDataset(path, batch_size=4, transform=draw, **options)


def one_pass(loader):
    """The (id, draw from rng) pairs in order, and all draws from the global generators."""
    batches = list(loader)
    own = [pair for batch in batches for pair in zip(batch.ids.tolist(), batch["rng"].tolist(), strict=True)]
    return own, [number for batch in batches for number in batch["globals"].flatten().tolist()]


def reference(path, epoch, **options):
    loader = Loader(dataset(path, **options), workers=0)
    loader.set_epoch(epoch)
    return one_pass(loader)[0]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_no_worker_or_epoch_repeats_a_draw(path, method, persistent):
    data = dataset(path)
    loader = DataLoader(data, 4, num_workers=2, multiprocessing_context=method, persistent_workers=persistent)
    passes = []
    for epoch in (None, None, 7):
        if epoch:
            data.set_epoch(epoch)
        torch.manual_seed(0)  # gives the workers of every pass the same base seed
        passes.append(one_pass(loader))
    assert [own for own, _ in passes] == [reference(path, epoch) for epoch in (0, 1, 7)]
    assert len({number for own, _ in passes for _, number in own}) == 3 * 40
    assert len({number for _, drawn in passes for number in drawn}) == 3 * 3 * 40


def test_set_epoch_holds_and_repeats_every_draw(path):
    data = dataset(path)
    loader = DataLoader(data.batches(), batch_size=None, num_workers=2, persistent_workers=True)
    data.set_epoch(3)
    assert one_pass(loader) == one_pass(loader)


def test_passes_advance_when_the_number_of_workers_changes(path):
    data = dataset(path)
    for epoch, workers in enumerate([1, 3, 0, 2]):
        assert one_pass(DataLoader(data, 4, num_workers=workers))[0] == reference(path, epoch)


def test_rng_ignores_ranks_and_the_global_generators_do_not(path):
    passes = []
    for rank in range(2):
        torch.manual_seed(0)
        passes.append(one_pass(DataLoader(dataset(path, rank=rank, world_size=2), 4, num_workers=1)))
    assert sorted(passes[0][0] + passes[1][0]) == sorted(reference(path, 0))
    assert not set(passes[0][1]) & set(passes[1][1])


def test_the_seed_changes_the_draws(path):
    assert not set(reference(path, 1, seed=0)) & set(reference(path, 0, seed=1))


def test_the_users_own_generators_are_left_alone(path):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    data = ShardDataset(path, batch_size=4, transform=lambda example, rng: {"x": rng.random()})
    assert len(list(data)) == 40 and len(list(Loader(data, workers=2))) == 10
    assert states() == before


def test_the_generator_is_in_every_way_that_of_its_seed(path):
    def check(batch, rng):
        same = np.random.default_rng(rng.bit_generator.seed_seq.entropy)
        for use in (
            lambda each: pickle.loads(pickle.dumps(each)).random(),
            lambda each: each.integers(2**62, size=3).tolist(),
            lambda each: [child.random() for child in each.spawn(2) + each.spawn(1)],
            lambda each: each.bit_generator.seed_seq.generate_state(5).tolist(),
        ):
            assert use(rng) == use(same)
        return batch

    assert len(list(Loader(ShardDataset(path, batch_size=4, batch_transform=check)))) == 10
