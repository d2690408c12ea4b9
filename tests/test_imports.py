"""Each layer is an ordinary client of those beneath it."""

import ast
import importlib
import importlib.util
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"lantern_kernels": ROOT, "lantern_decode": ROOT / "python"}

# From the bottom up. A module may import its own layer and lower ones.
LAYERS = {
    "lantern_kernels": [
        {"core"},
        {"reference"},
        {"cpu", "triton", "cuda"},
        {"dispatch", "graphs"},
        {"ops"},
        {"nn", "drafting"},
        {"selfcheck"},
        {"speculator"},
        {"adapters"},
        {"__init__", "__main__"},
    ],
    "lantern_decode": [
        {"errors", "extras", "checks", "demo", "io"},
        {"models"},
        {"engine", "drafters", "method", "decoder", "serving"},
        {"training", "evaluation", "demo.compare"},
        {"jobs"},
        {"cli", "__init__", "__main__"},
    ],
}
PUBLIC_MODULES = ["", ".nn", ".drafting", ".selfcheck", ".adapters", ".adapters.transformers"]


def modules(package):
    for path in sorted((FOLDERS[package] / package).rglob("*.py")):
        name = ".".join(path.relative_to(FOLDERS[package]).with_suffix("").parts)
        yield name, ast.parse(path.read_text("utf-8"))


def imports(name, tree):
    """Dotted names, with the imported attribute last."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(relative, name.rpartition(".")[0])
            yield from (f"{source}.{alias.name}" for alias in node.names)


def layer(name):
    package, *parts = name.split(".")
    for part in (".".join(parts[:2]), ".".join(parts[:1])):
        for height, members in enumerate(LAYERS[package]):
            if part in members:
                return height
    raise AssertionError(f"{name} is in no layer")


@pytest.mark.parametrize("package", LAYERS)
def test_no_import_runs_upward(package):
    upward = [
        f"{name} imports {imported}"
        for name, tree in modules(package)
        for imported in imports(name, tree)
        if imported.startswith(f"{package}.") and layer(imported) > layer(name)
    ]
    assert not upward


def test_the_kernel_package_imports_only_torch_triton_and_numpy():
    found = {
        imported.partition(".")[0]
        for name, tree in modules("lantern_kernels")
        for imported in imports(name, tree)
    }
    assert found - sys.stdlib_module_names == {"lantern_kernels", "torch", "triton", "numpy"}


def test_the_decoder_uses_only_the_kernel_packages_public_names():
    public = set()
    for module in (f"lantern_kernels{suffix}" for suffix in PUBLIC_MODULES):
        public |= {module, *(f"{module}.{x}" for x in importlib.import_module(module).__all__)}
    for name, tree in modules("lantern_decode"):
        used = {x for x in imports(name, tree) if x.startswith("lantern_kernels")}
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        used |= {f"lantern_kernels.{x.attr}" for x in attributes if ast.unparse(x.value) == "lk"}
        assert used <= public, name
        foreign = {node.attr for node in attributes if ast.unparse(node.value) != "self"}
        assert not foreign & {"_pooling", "_serve", "_packed", "_kind"}, name
