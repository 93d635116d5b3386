import pytest
from hypothesis import HealthCheck, settings

from tests.support import sentences, write

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def records():
    return sentences(1000)


@pytest.fixture(scope="session")
def shards(tmp_path_factory, records):
    """`records` in several shards. Tests must not change it."""
    return write(tmp_path_factory.mktemp("shards") / "data", records, shard_size="20KB")
