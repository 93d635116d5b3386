import pytest

from tests.support import write


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("SHARDIO_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "shardio" / "derived"


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    """60 numbered records in several blocks, and so in several parts."""
    records = [{"n": n, "token": [f"w{n}", "x"], "tag": ["B", "O"]} for n in range(60)]
    return write(tmp_path_factory.mktemp("numbered") / "data", records, shard_size=150)
