"""With the real `datasets` library, on data made here."""

import pytest

from shardio import ShardReader, UsageError, write_shards
from tests.sources.support import converted, refusal

pytestmark = pytest.mark.integration
NAMES = ["O", "B-PER", "I-PER"]
RECORDS = [{"tokens": ["a", f"w{n}"], "ner_tags": [0, n % 2], "topic": n % 2 - 1} for n in range(30)]


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    # The hub's library reads its variables once, so it is loaded first. Otherwise later tests would stay offline.
    monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    return pytest.importorskip("datasets")


@pytest.fixture
def dataset(datasets):
    features = {
        "tokens": datasets.Sequence(datasets.Value("string")),
        "ner_tags": datasets.Sequence(datasets.ClassLabel(names=NAMES)),
        "topic": datasets.ClassLabel(names=["news", "sport"]),
    }
    return datasets.Dataset.from_list(RECORDS, datasets.Features(features))


@pytest.mark.parametrize("how", ["dataset", "iterable", "numpy", "save_to_disk", "parquet"])
def test_records_and_label_names_are_kept(tmp_path, dataset, how):
    source = {"dataset": dataset, "iterable": dataset.to_iterable_dataset(), "numpy": dataset.with_format("numpy")}
    dataset.save_to_disk(tmp_path / "save_to_disk", num_shards=3)
    dataset.to_parquet(tmp_path / "parquet")
    assert write_shards(source.get(how, tmp_path / how), tmp_path / "out") == len(RECORDS)
    reader = ShardReader(tmp_path / "out")
    assert list(reader) == RECORDS
    assert reader.vocab["ner_tags"].decode([0, 1, 2]) == NAMES
    assert reader.vocab["topic"].decode([1]) == ["sport"]


def test_a_view_is_written_as_it_iterates(tmp_path, dataset):
    views = [
        dataset.shuffle(seed=1, keep_in_memory=True).select(range(7)),
        dataset.with_format(columns=["tokens"]),
        dataset.with_transform(lambda batch: {"size": list(map(len, batch["tokens"]))}),
    ]
    for view in views:
        write_shards(view, tmp_path / "out", overwrite=True)
        assert list(ShardReader(tmp_path / "out")) == list(view)


def test_a_saved_folder_is_read_without_its_cache_files(tmp_path, datasets, dataset):
    dataset.save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda record: {"topic": 0})
    assert list((tmp_path / "saved").glob("cache-*.arrow"))
    assert converted(tmp_path / "saved") == RECORDS


def test_splits_are_never_mixed(tmp_path, datasets, dataset):
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([0]))
    splits.save_to_disk(tmp_path / "saved")
    assert "holds the splits 'train', 'test'" in refusal(tmp_path / "saved")
    assert converted(tmp_path / "saved" / "test") == RECORDS[:1]
    with pytest.raises(UsageError, match="one split"):
        write_shards(splits, tmp_path / "out")
