import pytest

pytest.register_assert_rewrite("tests.distributed.launch", "tests.distributed.watch")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The paths of the training and the dev set."""
    from tests.distributed.watch import DEV, TRAIN, write_named  # after its asserts were set to be rewritten

    folder = tmp_path_factory.mktemp("named")
    return write_named(folder / "train", TRAIN), write_named(folder / "dev", DEV)
