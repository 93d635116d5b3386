import re
import shlex

import pytest

from shardio.cli.main import main
from tests.support import ROOT, cli, sentences, write, write_jsonl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN = ["loading", "pipelines", "language-models", "tagging", "reference"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in RUN)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "corpus.jsonl", sentences(200))
    write(tmp_path / "dev", sentences(50, seed=1))
    for command in re.findall(r"^shardio (.*)", (ROOT / "README.md").read_text(), re.MULTILINE):
        assert cli(*shlex.split(command, comments=True)).exit_code == 0
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_every_option():
    reference = (ROOT / "docs" / "reference.md").read_text()
    options = {name for command in main.commands.values() for option in command.params for name in option.opts}
    assert [name for name in options if name.startswith("--") and name not in reference] == []
