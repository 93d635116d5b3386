import shutil
from contextlib import chdir

import pytest

from tests.manual.pages import blocks, own_files, run
from tests.remote.conftest import cache, moto, moto_endpoint, web  # noqa: F401 - fixtures
from tests.support import ROOT


@pytest.fixture(scope="session")
def example_data(tmp_path_factory):
    """A folder in which the first block of the loading guide has run, and which has a reader's own files."""
    folder, page = tmp_path_factory.mktemp("example"), ROOT / "docs" / "loading.md"
    (folder / "tools").symlink_to(ROOT / "tools")
    with chdir(folder):
        run(page, blocks(page)[:1])
    for name, data in own_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def folder(page, example_data, tmp_path, monkeypatch):
    """The working folder. It holds the example data, unless the page makes its own."""
    if "make_corpus.py" in "".join(code for _, code in blocks(page)):
        (tmp_path / "tools").symlink_to(ROOT / "tools")
    else:
        shutil.copytree(example_data, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
