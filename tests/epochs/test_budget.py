import json

import pytest
from torch.utils.data import DataLoader

from shardio import Collate, Loader, ShardDataset, ShardError
from tests.epochs.runs import loaders, take
from tests.support import cli, sentence, write


@pytest.fixture
def overlong(tmp_path):
    return write(tmp_path / "data", (sentence(n, size) | {"ents": [1, 2]} for n, size in enumerate([0, 3, 201])))


@pytest.mark.parametrize("pad_to", [None, 8, [16, 48, 128]])
@pytest.mark.parametrize("bucket", [True, False])
def test_padding_counts_against_the_budget(shards, pad_to, bucket):
    loader = Loader(ShardDataset(shards, max_tokens=256, bucket=bucket), collate=Collate(pad_to=pad_to))
    for _ in range(3):
        batches = list(loader)
        assert len(batches) == len(loader) and sum(batch.size for batch in batches) == 1000
        cells = [batch["token"].numel() for batch in batches]
        assert max(cells) <= 256 and sum(cells) / len(cells) > 0.7 * 256
        assert loader.tokens_per_batch == pytest.approx(loader.stats()["tokens"] / len(batches))


def test_workers_deliver_the_same_batches_as_the_loader(shards):
    dataset = ShardDataset(shards, max_tokens=200, window=100)
    dataset.set_epoch(1)
    batches = DataLoader(dataset.batches(), batch_size=None, num_workers=4)
    found = take(batches)
    assert found == take(Loader(dataset)) and len(found) == len(batches) and len(dataset) == 1000


def test_len_is_this_ranks_examples(shards):
    for loader in loaders(shards, 3, max_tokens=200):
        assert len(loader.dataset) == sum(batch.size for batch in loader)


def test_an_overlong_example_is_refused_before_the_first_step(overlong):
    with pytest.raises(ShardError, match=r"1 example.*max_tokens=200.*201 tokens.*overlong="):
        ShardDataset(overlong, max_tokens=200)
    with pytest.raises(ShardError, match="pad_to=8"):
        ShardDataset(overlong, max_tokens=201).batches(Collate(pad_to=8))


@pytest.mark.parametrize(
    ("choice", "pad_to", "kept"), [("truncate", None, 200), ("truncate", 16, 192), ("alone", None, 201)]
)
@pytest.mark.parametrize("transform", [None, lambda example, rng: example])
def test_an_overlong_example_is_cut_or_sent_alone(overlong, choice, pad_to, kept, transform):
    dataset = ShardDataset(overlong, max_tokens=200, overlong=choice, shuffle=False, raw=["tag"], transform=transform)
    short, long = Loader(dataset, collate=Collate(pad_to=pad_to))
    assert short.lengths.tolist() == [0, 3] and long.lengths.tolist() == [kept]
    wanted = sentence(2, kept)
    assert long["token_idx"].tolist() == [wanted["token_idx"]] and long["tag"] == [wanted["tag"]]
    assert long.lengths_of("ents").tolist() == [2]


@pytest.mark.parametrize("collate", [None, list])
def test_a_transform_may_not_push_a_batch_over_the_budget(shards, collate):
    dataset = ShardDataset(shards, max_tokens=200, transform=lambda example, rng: {"token": example["token"] * 2})
    with pytest.raises(ShardError, match="over max_tokens=200"):
        list(Loader(dataset, collate=collate))


def test_a_dataloader_cannot_form_budget_batches(shards):
    with pytest.raises(ShardError, match=r"ds\.batches\(\)"):
        next(iter(DataLoader(ShardDataset(shards, max_tokens=200), batch_size=8)))


@pytest.mark.parametrize("option", ["max_tokens", "batch_size"])
def test_inspect_predicts_steps_and_padding(shards, option):
    predicted = json.loads(cli("inspect", shards, "--json", "--" + option.replace("_", "-"), 128).stdout)["batches"]
    for name, bucket in (("bucketed", True), ("unbucketed", False)):
        dataset = ShardDataset(shards, bucket=bucket, **{option: 128})
        masks = [batch.mask for batch in Loader(dataset)]
        tokens = sum(int(mask.sum()) for mask in masks)
        assert predicted[name]["steps"] == len(masks)
        assert predicted[name]["padding"] == pytest.approx(1 - tokens / sum(mask.numel() for mask in masks))
        assert dataset.tokens_per_batch == pytest.approx(tokens / len(masks))
