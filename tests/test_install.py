"""The package as users get it, used from outside the checkout."""

import os
import shutil
import subprocess

import pytest

from tests.support import ROOT, files, python, sentences, write_jsonl

pytestmark = pytest.mark.integration
EPOCH = """
import shardio
from torch.utils.data import DataLoader
print(shardio.__file__, sum(batch.size for batch in DataLoader(shardio.ShardDataset("out/"), batch_size=24)))
"""


def package_files(parent):
    return {name for name in files(parent / "shardio") if "__pycache__" not in name}


@pytest.mark.parametrize("has_compiler", [True, False])
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_three_uses_work_once_installed(tmp_path, monkeypatch, origin, has_compiler):
    monkeypatch.delenv("SHARDIO_KERNEL", raising=False)
    if not has_compiler:
        monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*.so"))
    if origin == "wheel":
        python("-m", "build", "--outdir", tmp_path, source, timeout=280)
        (target,) = tmp_path.glob("*.whl")
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
            subprocess.run(["git", *command.split()], cwd=source, check=True)
        target = f"git+{source.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--target", site, target, timeout=280)
    assert sorted(path.name.split("-")[0] for path in site.iterdir()) == ["bin", "shardio", "shardio"]
    compiled = {"kernels/_compiled.abi3.so"} if has_compiler else set()
    assert package_files(site) == package_files(source) | compiled >= {"__init__.py", "py.typed"}

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    version = python(site / "bin" / "shardio", "--version", **outside).stdout
    assert version.endswith("(compiled kernel)\n" if has_compiler else "(numpy reference, no compiled kernel)\n")
    write_jsonl(tmp_path / "corpus.jsonl", sentences(100))
    python(site / "bin" / "shardio", "write", "corpus.jsonl", "out/", **outside)
    assert "100 examples" in python(site / "bin" / "shardio", "inspect", "out/", **outside).stdout
    assert python("-c", EPOCH, **outside).stdout == f"{site}/shardio/__init__.py 100\n"
