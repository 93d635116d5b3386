"""Two real ranks that all-reduce at every step, so that a rank with a step more or less would be caught."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from shardio import Collate, Loader, ShardDataset, head, mix, split
from tests.distributed import launch
from tests.distributed.watch import TRAIN, assert_epochs, each, flat, outcome
from tests.support import sentence, write
from tools.recipes.common import make_tagger, step_mean, summed_loss

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1500)]

LENGTHS = [1, 2, 3, 9, 10]
FORMS = {
    "plain": lambda ds, workers: DataLoader(ds(), batch_size=2, num_workers=workers),
    "told": lambda ds, workers: DataLoader(ds(batch_size=2), batch_size=2, num_workers=workers, collate_fn=Collate()),
    "batches": lambda ds, workers: DataLoader(ds(batch_size=2).batches(), batch_size=None, num_workers=workers),
    "loader": lambda ds, workers: Loader(ds(batch_size=2), workers=workers),
    "budget": lambda ds, workers: DataLoader(ds(max_tokens=10).batches(), batch_size=None, num_workers=workers),
    "budget loader": lambda ds, workers: Loader(ds(max_tokens=10), workers=workers),
    "single rows": lambda ds, workers: Loader(ds(batch_size=1), workers=workers),
}
REPEATS = {"plain": 1, "told": 1, "single rows": 1}
STARTS = ["fork", "spawn", "forkserver"]
PIPELINES = {
    "part": lambda train, five: ShardDataset(split(train, 0.7, 0.3)[0], batch_size=4),
    "mixture": lambda train, five: ShardDataset(mix([head(train, 21), five], [1, 1]), columns="tag", max_tokens=200),
    "packed": lambda train, five: ShardDataset(train, batch_size=2, pack_to=128, overlong="truncate"),
}


def in_step(loader):
    """One all-reduce for each batch, and one at the end, which would meet another rank's batch too many."""
    steps = []
    for batch in loader:
        dist.all_reduce(present := torch.ones(1))
        assert present == 2
        steps.append({"ids": batch.ids.tolist(), "filler": batch.filler.tolist(), "tokens": batch.mask.sum(1).tolist()})
    dist.all_reduce(present := torch.zeros(1))
    assert present == 0
    assert len(steps) == len(loader)
    return steps


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).tolist()


def job(folder, train_path, five_path, uneven_path):
    # With these gone, only the process group can tell the rank, and a spawned worker cannot see that.
    rank, world = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    early = {start: ShardDataset(train_path, batch_size=4) for start in STARTS}
    early_loader = Loader(ShardDataset(train_path, max_tokens=200))
    undecided = ShardDataset(five_path, batch_size=2, shuffle=False)
    dist.init_process_group("gloo", rank=rank, world_size=world)
    torch.manual_seed(rank)

    result = {"undecided": outcome(list, undecided), "early loader": in_step(early_loader) + in_step(early_loader)}
    for start, ds in early.items():
        workers = {"num_workers": 2, "multiprocessing_context": start, "persistent_workers": start != "fork"}
        loader = DataLoader(ds.batches(), batch_size=None, **workers)
        result[start] = in_step(loader) + in_step(loader)
    for form, make in FORMS.items():
        for workers in (0, 2):
            loader = make(lambda **options: ShardDataset(five_path, **options), workers)
            result[f"{form} {workers}"] = in_step(loader)
            loader = make(
                lambda **options: ShardDataset(five_path, shuffle=False, distributed=True, **options), workers
            )
            result[f"dev {form} {workers}"] = in_step(loader)
    # The mixture repeats a tiny dataset, and the packed rows truncate, on purpose. Both warnings have their own tests.
    warnings.filterwarnings("ignore", ".*(repeats examples so often|overlong='truncate' cuts examples)")
    for name, make in PIPELINES.items():
        result[name] = in_step(Loader(make(train_path, five_path)))
    result["whole"] = in_step(Loader(ShardDataset(five_path, batch_size=2, shuffle=False, distributed=False)))
    result["peers"] = in_step(Loader(ShardDataset(train_path, batch_size=4, rank=1, world_size=3)))

    uneven = ShardDataset(uneven_path, batch_size=1)
    model, (batch,) = DistributedDataParallel(make_tagger(uneven)), Loader(uneven)
    result["step mean"] = gradient(model, step_mean(summed_loss(model, batch), batch))
    result["epoch mean"] = gradient(model, summed_loss(model, batch) / uneven.tokens_per_batch)
    result["rank mean"] = gradient(model, summed_loss(model, batch) / batch.mask.sum())
    return result


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return write(tmp_path_factory.mktemp("uneven") / "data", [sentence(0, 10), sentence(1, 100)])


@pytest.fixture(scope="module")
def five(tmp_path_factory):
    return write(tmp_path_factory.mktemp("five") / "data", map(sentence, range(5), LENGTHS))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, data, five, uneven):
    return launch.torchrun(job, tmp_path_factory.mktemp("ranks"), data[0], five, uneven)


def rows(ranks, case):
    """(id, filler, tokens under the mask) of every row on every rank."""
    steps = flat(each(ranks, case))
    return sorted(flat(zip(step["ids"], step["filler"], step["tokens"], strict=True) for step in steps))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("form", FORMS)
def test_five_examples_keep_two_ranks_in_step(ranks, form, workers):
    found = rows(ranks, f"{form} {workers}")
    assert [number for number, filler, _ in found if not filler] == list(range(5))
    assert len(found) == 5 + REPEATS.get(form, 0)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("form", FORMS)
def test_evaluation_counts_each_token_once(ranks, form, workers):
    found = rows(ranks, f"dev {form} {workers}")
    assert [(number, tokens) for number, _, tokens in found if tokens] == list(enumerate(LENGTHS))
    assert [tokens for _, filler, tokens in found if filler] == [0] * REPEATS.get(form, 0)


@pytest.mark.parametrize("case", [*STARTS, "early loader"])
def test_a_dataset_built_before_the_process_group_finds_its_rank(ranks, case):
    assert_epochs([each(steps, "ids") for steps in each(ranks, case)], TRAIN, epochs=2)


@pytest.mark.parametrize("name", PIPELINES)
def test_parts_mixtures_and_packed_rows_keep_two_ranks_in_step(ranks, data, five, name):
    alone = [number for batch in Loader(PIPELINES[name](data[0], five)) for number in batch.ids.tolist()]
    assert sorted(flat(each(flat(each(ranks, name)), "ids"))) == sorted(alone)


def test_evaluation_data_must_say_whether_to_split(ranks):
    assert all("distributed=True" in error for error in each(ranks, "undecided", "error"))
    assert [flat(each(steps, "ids")) for steps in each(ranks, "whole")] == [list(range(5))] * 2


def test_processes_given_the_same_rank_get_the_same_batches(ranks, data):
    expected = [batch.ids.tolist() for batch in Loader(ShardDataset(data[0], batch_size=4, rank=1, world_size=3))]
    assert [each(steps, "ids") for steps in each(ranks, "peers")] == [expected] * 2


def test_every_token_weighs_the_same_with_10_on_one_rank_and_100_on_the_other(ranks, uneven):
    ds = ShardDataset(uneven, batch_size=2)
    model, (batch,) = make_tagger(ds), Loader(ds)
    expected = pytest.approx(gradient(model, summed_loss(model, batch) / 110), abs=1e-6)
    for result in ranks:
        assert result["step mean"] == expected
        assert result["epoch mean"] == expected
        assert result["rank mean"] != expected
