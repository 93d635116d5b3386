"""An export from and to a server."""

import pytest

from shardio import StorageError, export

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("name", ["a.conll", "a.parquet"])
def test_a_remote_export_has_the_bytes_of_a_local_one(moto, many, tmp_path, name):
    moto.put(name, b"old")
    export(moto.upload(many[0]), f"{moto.url}/{name}")
    export(many[0], tmp_path / name)
    assert moto.get(name) == (tmp_path / name).read_bytes()


def test_a_web_server_is_refused_as_the_target(web, many):
    with pytest.raises(StorageError, match="cannot write over HTTP"):
        export(many[0], f"{web.url}/a.jsonl")
