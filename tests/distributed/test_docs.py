"""The code that docs/distributed.md shows is the code that the other tests here run."""

import re
from textwrap import indent

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.integration


def test_the_page_quotes_every_recipe_and_nothing_else():
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / "distributed.md").read_text(), re.S | re.M)
    scripts = {path.name: path.read_text() for path in (ROOT / "tools" / "recipes").glob("[!_]*.py")}
    quoted = set()
    for block in blocks:
        homes = {name for name, code in scripts.items() if block in code or indent(block, "    ") in code}
        assert homes, block
        quoted |= homes
    assert quoted == set(scripts)


def test_shardio_imports_no_framework(data):
    code = (
        "import sys, shardio; loader = shardio.Loader(shardio.ShardDataset(sys.argv[1], batch_size=4)); "
        "loader.set_epoch(1); list(loader); print(*sys.modules)"
    )
    imported = set(python("-c", code, data[0]).stdout.split())
    assert "torch" in imported
    assert not imported & {"accelerate", "lightning", "torchdata", "transformers"}
