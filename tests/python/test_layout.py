"""Includes and imports run one way: docs/contributing.md lists the layers, the lowest first."""

import ast
import graphlib
import re

import pytest

from support import ROOT

PAGE = (ROOT / "docs/contributing.md").read_text()
FOLDERS = re.findall(r"^\| `csrc/(\w+)`", PAGE, re.M)
MODULES = [
    name
    for cell in re.findall(r"^\| (`_.*?) \|", PAGE, re.M)
    for name in re.findall(r"`(\w+)`", cell)
]
PACKAGE = ROOT / "python/samestep"
#: Public headers keep their released paths, so these belong to another folder than their path says.
HEADERS = {
    "export.h": "base",
    "samestep.h": "ops",
    "data/state.h": "order",
    "determinism/digest.h": "runtime",
    "determinism/guard.h": "guard",
    "determinism/trace.h": "trace",
    "determinism/trace_diff.h": "trace",
    "train/gradient_reducer.h": "reduce",
    "train/accumulation.h": "reduce",
    "train/clip.h": "reduce",
    "train/checkpoint.h": "checkpoint",
}


def folder_of(include):
    path = include.removeprefix("samestep/")
    return HEADERS.get(path, path.split("/")[0])


def includes():
    """Each C++ file, by the name that others include it by, and what it includes."""
    for root in (ROOT / "csrc", ROOT / "include"):
        for file in (*root.rglob("*.h"), *root.rglob("*.cpp")):
            yield (
                str(file.relative_to(root)),
                re.findall(r'#include [<"](.*)[>"]', file.read_text()),
            )


def imports():
    """Each Python module, and the package's modules that it imports, even in a function."""
    names = {
        ".".join(f.relative_to(PACKAGE).with_suffix("").parts): f for f in PACKAGE.rglob("*.py")
    }
    for name, file in names.items():
        found = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                found |= {node.module, *(f"{node.module}.{item.name}" for item in node.names)}
            elif isinstance(node, ast.Import):
                found |= {item.name for item in node.names}
        own = {
            module.removeprefix("samestep.") for module in found if module.startswith("samestep.")
        }
        yield name, own & names.keys()


def test_the_map_lists_every_folder_and_module():
    assert sorted(FOLDERS) == sorted(folder.name for folder in (ROOT / "csrc").iterdir())
    assert set(MODULES) == {name.split(".")[0] for name, _ in imports()} - {"__init__", "__main__"}


def test_a_folder_includes_only_from_those_above_it():
    files = dict(includes())
    for file, included in files.items():
        allowed = FOLDERS[: FOLDERS.index(folder_of(file)) + 1]
        assert [n for n in included if n in files and folder_of(n) not in allowed] == [], file
        if folder_of(file) in ("base", "order"):
            assert [n for n in included if re.match("(ATen|c10|torch)/", n)] == [], file


def test_a_module_imports_only_from_those_above_it():
    for module, imported in imports():
        if (top := module.split(".")[0]) in MODULES:
            allowed = MODULES[: MODULES.index(top) + 1]
            assert [name for name in imported if name.split(".")[0] not in allowed] == [], module


@pytest.mark.parametrize("graph", [includes, imports])
def test_no_files_need_each_other(graph):
    edges = dict(graph())
    assert len(edges) > 40
    assert set(graphlib.TopologicalSorter(edges).static_order()) >= set(edges)
