import pytest

from tests.stream.model import TOKENS, write_tokens


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """TOKENS, one example of seven to a block."""
    return write_tokens(tmp_path_factory.mktemp("text") / "data", TOKENS, 7, shard_size=1)
