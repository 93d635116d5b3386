"""The peer benchmark, with those peers that need no environment of their own."""

import json

import numpy as np
import pytest

from tests.support import python

pytestmark = pytest.mark.integration


def test_it_measures_each_loader_and_writes_the_page(tmp_path):
    pytest.importorskip("psutil")
    pytest.importorskip("pandas")
    peers = ["parquet", "memmap", "json-files"]
    sizes = ["--examples", "600", "--documents", "30", "--repeats", "1"]
    python("-m", "benchmarks.peers.compare", *sizes, "--out", tmp_path, "--peers", *peers)
    sentences = json.loads((tmp_path / "peers.json").read_text())["corpora"]["Sentences"]
    padding = {name: peer["batch"]["24"]["padding"] for name, peer in sentences["peers"].items()}
    assert sentences["examples"] == 600 and list(padding) == ["shardio", *peers]
    assert 0 < padding["shardio"] < 0.3 < padding["memmap"]
    assert all(f"| {name} |" in (tmp_path / "peers.md").read_text() for name in padding)
    assert (tmp_path / "peers.svg").read_text().count(">shardio<") == 4


def test_its_checksum_ignores_padding_and_row_order_and_nothing_else():
    from benchmarks.peers.measure import checksum

    def of(token, tag):
        return checksum(np.array(token), np.array(tag))

    right = of([[5, 6], [7, 0]], [[1, 2], [3, 0]])
    assert of([[7, 0, 0], [5, 6, 0]], [[3, 0, 0], [1, 2, 0]]) == right
    assert of([[6, 5], [7, 0]], [[2, 1], [3, 0]]) != right
    assert of([[5, 6], [7, 0]], [[3, 2], [1, 0]]) != right
    assert of([[5, 6]], [[1, 2]]) != right
