"""The whole path on a real corpus: the training set of UD English EWT."""

import json

import pytest

from tests.loading.ways import BARE, BATCHES, COLLATE, LOADER, check_epoch, load
from tests.support import cat, cli, corpus, files, write_jsonl


@pytest.fixture(scope="module")
def ewt():
    return [json.loads(line) for line in corpus("ewt-train.jsonl").read_bytes().splitlines()]


@pytest.fixture(scope="module", params=["64MB", "100KB"])
def shard_size(request):
    return request.param


@pytest.fixture(scope="module")
def path(tmp_path_factory, shard_size):
    out = tmp_path_factory.mktemp("ewt") / "out"
    assert cli("write", corpus("ewt-train.jsonl"), out, "--shard-size", shard_size).exit_code == 0
    return out


def test_cat_equals_the_input(path, ewt):
    summary = json.loads(cli("inspect", path, "--json").stdout)
    assert cat(path) == ewt and (summary["examples"], summary["tokens"]) == (12_544, 204_577)


@pytest.mark.parametrize(("way", "padding"), [(BARE, 0.03), (COLLATE, 0.02), (BATCHES, 0.02), (LOADER, 0.02)])
def test_each_way_is_right_and_pads_little(path, ewt, way, padding):
    assert check_epoch(load(way, path, 24, workers=2), ewt) < padding


def test_workers_do_not_change_the_batches(path):
    orders = [
        [b.ids.tolist() for b in load(way, path, 24, workers)]
        for way in (COLLATE, BATCHES, LOADER)
        for workers in (0, 3, 8)
    ]
    assert all(order == orders[0] for order in orders)


@pytest.mark.parametrize(
    ("columns", "most"), [(["token", "token_idx", "tag", "tag_idx"], 0.76), (["token", "tag"], 0.82)]
)
def test_smaller_than_parquet(ewt, tmp_path, shard_size, columns, most):
    import pyarrow.json
    import pyarrow.parquet

    source = write_jsonl(tmp_path / "in.jsonl", ({name: record[name] for name in columns} for record in ewt))
    pyarrow.parquet.write_table(pyarrow.json.read_json(source), tmp_path / "p", compression="zstd", compression_level=3)
    assert cli("write", source, tmp_path / "out", "--shard-size", shard_size).exit_code == 0
    assert sum(map(len, files(tmp_path / "out").values())) <= most * (tmp_path / "p").stat().st_size
