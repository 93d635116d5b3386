import ast

import pytest

from tests.support import ROOT

BASE = ["errors", "pool"]
BELOW = {
    "errors": [],
    "pool": ["errors"],
    "storage": BASE,
    "format": [*BASE, "storage"],
    "plan": [*BASE, "format"],
    "sources": [*BASE, "storage", "format"],
    "read": [*BASE, "storage", "format", "plan"],
    "write": [*BASE, "storage", "format", "plan", "read", "sources"],
    "derived": [*BASE, "storage", "format", "plan", "read", "sources", "write"],
    "torch": [*BASE, "storage", "format", "plan", "read"],
    "cli": [*BASE, "storage", "format", "plan", "read", "sources", "write"],
}
LAYERS = sorted(
    path.stem for path in (ROOT / "shardio").iterdir() if path.stem not in ("py", "__main__") and "__" not in path.stem
)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down_and_only_one_layer_has_torch(layer):
    for path in [*(ROOT / "shardio").glob(f"{layer}.py"), *(ROOT / "shardio" / layer).rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, inner, *_ in (f"{prefix}{name.name}.".split(".") for name in node.names):
                    assert package != "torch" or layer == "torch", path
                    assert package != "shardio" or inner in (layer, "__version__", *BELOW[layer]), (path, inner)
