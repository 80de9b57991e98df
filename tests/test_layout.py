"""Imports follow the layer order in docs/development.md, so any module can be imported first."""

import ast
import importlib
import sys
from importlib.util import resolve_name
from pathlib import Path
from unittest import mock

import pytest

PACKAGE_DIRECTORY = Path(__file__).parent.parent / "tempscale_torch"
LAYERS = [
    *("__main__", "cli", "__init__", "metrics", "metric_migration", "model_selection", "scalers"),
    *("evaluation", "fitting", "inference", "distributed", "data", "sampling", "scaling"),
    *("scaling_triton", "triton_utils", "statistics", "numerics", "devices", "chunking", "errors"),
    *("atomic_write", "formatting"),
]
MODULE_PATHS = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts): path
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
}


def get_layer(module_name):
    layer = (*module_name.split(".")[1:2], "__init__")[0]
    return layer if layer in LAYERS else "__init__"  # A public name of the package.


def test_modules_import_only_from_lower_layers():
    edges = set()
    for module_name, path in MODULE_PATHS.items():
        assert module_name.split(".")[1] in LAYERS
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                relative_name = "." * node.level + (node.module or "")
                source = resolve_name(relative_name, module_name.rpartition(".")[0])
                imported_layers = {get_layer(f"{source}.{alias.name}") for alias in node.names}
                edges |= {(get_layer(module_name), layer) for layer in imported_layers}
    assert len(edges) > 25
    assert not [edge for edge in edges if LAYERS.index(edge[0]) > LAYERS.index(edge[1])]
    assert not edges & {("evaluation", "fitting"), ("data", "sampling"), ("fitting", "inference")}


@pytest.mark.slow
def test_any_module_can_be_imported_first():
    pytest.importorskip("triton")
    module_names = [
        name.removesuffix(".__init__") for name in MODULE_PATHS if "__main__" not in name
    ]
    for module_name in module_names:  # So that third-party modules stay loaded below.
        importlib.import_module(module_name)
    with mock.patch("torch.library.Library"):  # An operator can be defined only once.
        for module_name in module_names:
            with mock.patch.dict(sys.modules):
                for name in [name for name in sys.modules if name.startswith("tempscale_torch")]:
                    del sys.modules[name]
                assert importlib.import_module(module_name).__name__ == module_name
