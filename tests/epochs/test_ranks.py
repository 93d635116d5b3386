import pytest
import torch
from torch.utils.data import DataLoader

from shardio import Loader, ShardDataset, ShardError, ShardWarning, TokenStream
from tests.epochs.runs import loaders, seen, take
from tests.support import sentences, write


def as_rank(monkeypatch, rank, world):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(world))


def test_the_rank_is_found_late_and_the_global_seed_does_not_matter(shards, monkeypatch):
    ranks = []
    for rank, loader in enumerate([Loader(ShardDataset(shards, batch_size=8)) for _ in range(2)]):
        as_rank(monkeypatch, rank, 2)
        torch.manual_seed(rank)
        ranks.append(take(loader))
    assert len(ranks[0]) == len(ranks[1]) and sorted(seen(ranks)) == list(range(1000))


def test_explicit_ranks_override_the_environment(shards, monkeypatch):
    wanted = take(loaders(shards, 2, batch_size=8)[1])
    as_rank(monkeypatch, 3, 4)
    assert take(loaders(shards, 2, batch_size=8)[1]) == wanted


WAYS_TO_LOAD = [
    lambda path, **options: Loader(ShardDataset(path, batch_size=8, **options)),
    lambda path, **options: DataLoader(ShardDataset(path, **options), batch_size=8),
    lambda path, **options: ShardDataset(path, batch_size=8, **options).batches(),
    lambda path, **options: TokenStream(path, column="token_idx", batch_size=2, bptt=8, **options),
]


@pytest.mark.parametrize("load", WAYS_TO_LOAD)
def test_slurm_tasks_that_would_each_read_everything_get_a_warning(shards, monkeypatch, load):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    loader = load(shards)  # There is no warning yet, since the process group may come later.
    with pytest.warns(ShardWarning, match="SLURM task 0 of 4.*each task reads all the data"):
        steps = len(list(loader))
    assert len(list(load(shards, distributed=False))) == steps
    assert len(list(load(shards, rank=0, world_size=4))) < steps / 3
    as_rank(monkeypatch, 0, 4)
    assert len(list(load(shards))) < steps / 3


def test_a_single_slurm_task_gets_no_warning(shards, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert len(list(ShardDataset(shards))) == 1000


def test_evaluation_must_say_whether_to_split(shards, monkeypatch):
    early = ShardDataset(shards, batch_size=8, shuffle=False)
    as_rank(monkeypatch, 1, 2)
    for use in (lambda: ShardDataset(shards, shuffle=False), lambda: iter(early), lambda: len(early)):
        with pytest.raises(ShardError, match=r"distributed=True.*distributed=False"):
            use()
    assert len(list(ShardDataset(shards, shuffle=False, distributed=True))) == 500
    assert len(list(ShardDataset(shards, shuffle=False, distributed=False))) == 1000


@pytest.mark.parametrize("form", [Loader, lambda dataset: DataLoader(dataset, batch_size=1)])
def test_a_masked_metric_counts_each_example_once(tmp_path, form):
    records = sentences(5)
    path = write(tmp_path / "data", records)
    ranks = [list(form(ShardDataset(path, batch_size=1, shuffle=False, rank=rank, world_size=4))) for rank in range(4)]
    assert [len(rank) for rank in ranks] == [2] * 4
    total = sum(int(batch["token_idx"][batch.mask].sum()) for rank in ranks for batch in rank)
    assert total == sum(sum(record["token_idx"]) for record in records)


@pytest.mark.parametrize("told", [True, False])
def test_one_shard_feeds_many_ranks_and_workers(tmp_path, told):
    path = write(tmp_path / "data", sentences(41))
    datasets = [ShardDataset(path, batch_size=2 if told else None, rank=rank, world_size=2) for rank in range(2)]
    ranks = [take(DataLoader(dataset, batch_size=2, num_workers=4)) for dataset in datasets]
    assert len(ranks[0]) == len(ranks[1]) == 11 and sorted(seen(ranks)) == list(range(41))


def test_dropping_everything_warns(shards):
    with pytest.warns(ShardWarning, match="leaves no batches"):
        assert list(Loader(ShardDataset(shards, batch_size=600, drop_last=True, rank=0, world_size=2))) == []


@pytest.mark.parametrize(
    "ranks", [{"rank": 2, "world_size": 2}, {"rank": 0}, {"world_size": 2}, {"rank": -1, "world_size": 2}]
)
def test_impossible_ranks_are_refused(shards, ranks):
    with pytest.raises(ShardError, match="rank"):
        ShardDataset(shards, **ranks)
