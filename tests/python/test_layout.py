"""The trees have the same rooms, and a room uses only those before it in docs/contributing.md."""

import ast
import graphlib
import re

import pytest

from support import ROOT

ROOMS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/contributing.md").read_text(), re.M)
PACKAGE = ROOT / "python/samestep"
TREES = "include/samestep", "csrc", "python/samestep", "tests/cpp", "tests/python"


def room_of(name):
    """For a header's path or a module's name. A file beside the rooms has none."""
    first = re.split("[/.]", name.removeprefix("samestep/"))[0].removeprefix("_")
    return first if first in ROOMS else None


def includes():
    """Each C++ file, by the name that others include it by, and what it includes."""
    for root in (ROOT / "csrc", ROOT / "include"):
        for file in (*root.rglob("*.h"), *root.rglob("*.cpp")):
            yield (
                str(file.relative_to(root)),
                re.findall(r'#include [<"](.*)[>"]', file.read_text()),
            )


def imported_by(file):
    """The modules that a file imports, even in a function. Any imported name may be one."""
    found = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            found |= {node.module, *(f"{node.module}.{item.name}" for item in node.names)}
        elif isinstance(node, ast.Import):
            found |= {item.name for item in node.names}
    return found


def imports():
    """Each module of the package, and the others that it imports."""
    files = {
        ".".join(f.relative_to(PACKAGE).with_suffix("").parts): f for f in PACKAGE.rglob("*.py")
    }
    for name, file in files.items():
        yield (
            name,
            {module.removeprefix("samestep.") for module in imported_by(file)} & files.keys(),
        )


@pytest.mark.parametrize("tree", TREES)
def test_each_folder_is_a_room(tree):
    sources = [f for f in (ROOT / tree).rglob("*") if f.suffix in (".h", ".cpp", ".py")]
    if tree.startswith("tests"):
        sources = [file for file in sources if "test" in file.stem]
    folders = {parts[0] for f in sources if len(parts := f.relative_to(ROOT / tree).parts) > 1}
    assert len(folders) >= 5 and [name for name in folders if room_of(name) is None] == []


def test_the_package_has_at_most_six_files_beside_the_rooms():
    assert len([entry for entry in PACKAGE.iterdir() if entry.is_file()]) <= 6


@pytest.mark.parametrize("graph", [includes, imports])
def test_a_room_uses_only_those_above_it(graph):
    edges = dict(graph())
    for file, used in edges.items():
        if (room := room_of(file)) is not None:
            # The door to the ops is below all rooms. The other files beside them are above.
            allowed = ROOMS[: ROOMS.index(room) + 1]
            own = [name for name in used if name in edges and name != "_native"]
            assert [name for name in own if room_of(name) not in allowed] == [], file


@pytest.mark.parametrize("graph", [includes, imports])
def test_no_files_need_each_other(graph):
    edges = dict(graph())
    assert len(edges) > 40
    assert set(graphlib.TopologicalSorter(edges).static_order()) >= set(edges)


def test_order_needs_no_torch():
    edges = dict(includes())
    reached = [file for file in edges if room_of(file) == "order"]
    for file in reached:
        assert [name for name in edges[file] if re.match("(ATen|c10|torch)/", name)] == [], file
        reached += [name for name in edges[file] if name in edges and name not in reached]


def test_the_builder_imports_nothing_of_the_package():
    for file in (ROOT / "python/samestep_build").glob("*.py"):
        assert "samestep" not in {module.split(".")[0] for module in imported_by(file)}, file
