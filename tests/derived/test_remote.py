"""Sources and results in an object store."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest

from shardio import ShardReader, derive
from tests.derived.test_processes import run_ranks
from tests.remote.conftest import cache, s3, seaweed_endpoint, web  # noqa: F401

pytestmark = pytest.mark.integration
# ruff: noqa: F811


def test_ranks_wait_for_one_writer_and_take_over_from_a_dead_one(numbered, tmp_path, s3):
    result = run_ranks(tmp_path, True, s3.upload(numbered), f"{s3.url}/derived")
    assert result.startswith(f"{s3.url}/derived/function-") and not [n for n in s3.names() if n.endswith(".lock")]


def test_rivals_without_a_lease_get_the_one_result(numbered, s3, monkeypatch):
    monkeypatch.setattr("shardio.storage.remote.lease", lambda folder, name: nullcontext(True))
    with ThreadPoolExecutor(3) as threads:
        (result,) = set(threads.map(lambda _: derive(numbered, dict, version=1, workers=1, cache_dir=s3.url), "abc"))
    assert list(ShardReader(result)) == list(ShardReader(numbered))


def test_a_result_is_found_on_a_web_server(numbered, web):
    name = Path(derive(numbered, dict, version=1, workers=1, cache_dir=web.root / "derived")).name
    result = derive(numbered, dict, version=1, cache_dir=f"{web.url}/derived?key=1")
    assert result == f"{web.url}/derived/{name}?key=1" and len(ShardReader(result)) == 60
