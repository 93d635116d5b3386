"""Imports point down the layers, and never in a circle. One inside a function counts like any other."""

import ast
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support import ROOT

BASE = ["errors", "parallel", "kernels"]
BELOW = {
    "errors": [],
    "kernels": [],
    "parallel": ["errors"],
    "storage": BASE,
    "format": [*BASE, "storage"],
    "plan": [*BASE, "format"],
    "sources": [*BASE, "storage", "format"],
    "tokenizing": [*BASE, "storage", "format", "sources"],
    "read": [*BASE, "storage", "format", "plan"],
    "write": [*BASE, "storage", "format", "plan", "read", "sources", "tokenizing"],
    "exports": [*BASE, "storage", "format", "plan", "read", "sources", "tokenizing"],
    "derived": [*BASE, "storage", "format", "plan", "read", "sources", "tokenizing", "write"],
    "torch": [*BASE, "storage", "format", "plan", "read"],
    "cli": [*BASE, "storage", "format", "plan", "read", "sources", "tokenizing", "write", "exports"],
}
ONLY_IN = {"torch": "torch", **dict.fromkeys(["fsspec", "aiohttp", "botocore", "s3fs"], "storage")}


def imports(path, package):
    """Full names, such as shardio.errors.UsageError, however they are spelt."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def faults(root):
    modules = {}
    for path in (root / "shardio").rglob("*.py"):
        *package, stem = path.relative_to(root).with_suffix("").parts
        modules[".".join([*package, stem]).removesuffix(".__init__")] = set(imports(path, ".".join(package)))
    for top in ("shardio", "shardio.__main__"):  # these stand above all layers
        modules.pop(top, None)
    for module, names in modules.items():
        layer = module.split(".")[1]
        for name in names:
            library, inner, *_ = f"{name}.".split(".")
            upward = library == "shardio" and inner not in (layer, "__version__", *BELOW[layer])
            if upward or ONLY_IN.get(library, layer) != layer:
                yield f"{module} imports {name}"
    graph = {module: {n if n in modules else n.rpartition(".")[0] for n in names} for module, names in modules.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield f"a cycle of {', '.join(sorted(set(error.args[1])))}"


def test_imports_point_down_and_form_no_cycle():
    assert list(faults(ROOT)) == []


def test_no_two_classes_have_the_same_name():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "shardio").rglob("*.py"))
    names = Counter(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("from shardio.write.b import B", "shardio.read.a imports shardio.write.b.B"),
        ("from ..write import b", "shardio.read.a imports shardio.write.b"),
        ("from .. import Loader", "shardio.read.a imports shardio.Loader"),
        ("import shardio", "shardio.read.a imports shardio"),
        ("def late():\n    import torch.nn", "shardio.read.a imports torch.nn"),
        ("from fsspec import open", "shardio.read.a imports fsspec.open"),
        ("import shardio.read.b", "a cycle of shardio.read.a, shardio.read.b"),
        ("def late():\n    from . import c", "a cycle of shardio.read.a, shardio.read.b, shardio.read.c"),
    ],
)
def test_a_wrong_import_is_found(tmp_path, code, fault):
    (layer := tmp_path / "shardio" / "read").mkdir(parents=True)
    for name, text in {"a": code, "b": "from shardio.read.a import A", "c": "from .b import B"}.items():
        (layer / f"{name}.py").write_text(text)
    assert list(faults(tmp_path)) == [fault]
