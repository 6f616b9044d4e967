"""Programs and files of release 0.1.0 keep working. Later releases may only add to what is stored.

A failure here is mended in the library, never in the stored data, which programs/record_release.py
wrote with that release. release_test.cpp is the C++ counterpart.
"""

import hashlib
import json
import pickle
import re
import sys
import warnings
from functools import cache
from pkgutil import resolve_name

import pytest
from torch.utils.data import DataLoader

import samestep
import surface
from support import FROZEN, ROOT
from surface import behaviour, lanes_loader, rows_of

RELEASE = ROOT / "tests/data/release-0.1.0"
PROGRAM = ROOT / "tests/cpp/with_torch/release_test.cpp"


def stored(name):
    return json.loads((RELEASE / name).read_text())


SURFACE, PICKLES = stored("surface.json"), stored("pickles.json")
instances = cache(surface.instances)


def assert_takes_the_same_calls(released, now):
    assert [parameter for parameter in now if parameter in released] == released
    for at, parameter in enumerate(now):
        if parameter not in released:
            assert "=" in parameter or parameter.startswith("VAR_"), f"{parameter} is required"
            if parameter.startswith("POSITIONAL"):
                shifted = [later for later in now[at:] if "POSITIONAL" in later.split()[0]]
                assert not set(shifted) & set(released), f"{parameter} shifts released parameters"


def test_the_names_stay():
    assert set(SURFACE["names"]) <= set(samestep.__all__)
    assert [name for name in SURFACE["names"] if not hasattr(samestep, name)] == []
    assert isinstance(samestep.cmake_prefix_path, str)
    released, now = (
        [int(number) for number in re.findall(r"\d+", version)[:3]]
        for version in (SURFACE["version"], samestep.__version__)
    )
    assert now >= released


@pytest.mark.parametrize("name", SURFACE["functions"])
def test_functions_take_the_same_calls(name):
    now = surface.parameters(getattr(samestep, name))
    assert_takes_the_same_calls(SURFACE["functions"][name], now)


@pytest.mark.parametrize("name", SURFACE["classes"])
def test_classes_keep_their_members(name):
    released, kind, instance = SURFACE["classes"][name], getattr(samestep, name), instances()[name]
    assert isinstance(instance, kind)
    assert [base for base in released["bases"] if not issubclass(kind, resolve_name(base))] == []
    if released["constructor"] is not None:
        assert_takes_the_same_calls(released["constructor"], surface.parameters(kind))
    for method, parameters in released["methods"].items():
        assert_takes_the_same_calls(parameters, surface.parameters(getattr(instance, method)))
    for attribute in released["attributes"]:
        assert not callable(getattr(instance, attribute)), attribute
    assert [special for special in released["protocols"] if not hasattr(instance, special)] == []
    # Users unpack tuples, so a tuple cannot gain a field.
    kept = None if issubclass(kind, tuple) else len(released["fields"])
    assert surface.fields(kind)[:kept] == released["fields"]


def test_a_prepared_loader_keeps_the_attributes_of_a_data_loader():
    names = [name for name in vars(DataLoader(())) if not name.startswith("_")]
    assert [name for name in names if not hasattr(instances()["PreparedLoader"], name)] == []


@pytest.mark.parametrize("name", SURFACE["ops"])
def test_ops_keep_their_schemas(name):
    released, now = SURFACE["ops"][name], surface.schema(name)
    assert_takes_the_same_calls(released["parameters"], now["parameters"])
    assert (now["returns"], now["mutates"]) == (released["returns"], released["mutates"])


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_commands_keep_their_flags(command):
    assert SURFACE["commands"][command].items() <= surface.flags(*command.split()).items()


# The scripts that pip has already installed import one of these, and call it without arguments.
# The last is the one that it installs now.
ENTRY_POINTS = ["samestep._cli.main:main", "samestep_build.command:main"]


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_the_entry_points_stay(entry_point, monkeypatch, capsys):
    assert f'samestep = "{ENTRY_POINTS[-1]}"' in (ROOT / "pyproject.toml").read_text()
    traces = [str(FROZEN / "trace"), str(FROZEN / "trace-parted")]
    monkeypatch.setattr(sys, "argv", ["samestep", "diff", "--json", *traces])
    assert resolve_name(entry_point)() == 1
    assert json.loads(capsys.readouterr().out)["step"] == 1


@pytest.mark.parametrize("header", SURFACE["headers"])
def test_headers_stay_and_the_frozen_program_uses_them(header):
    names, program = set(SURFACE["headers"][header]), surface.code_of(PROGRAM)
    assert (surface.HEADERS / header).is_file()
    assert f"#include <{header}>" in program
    assert names <= set(re.findall(r"samestep::(\w+)", program))
    # The program includes all headers, so it would not notice a name that moved between them.
    for included in (header, "samestep/samestep.h"):
        code = "".join(surface.code_of(surface.HEADERS / h) for h in surface.reached_from(included))
        assert names - set(re.findall(r"\w+", code)) == set(), included


@pytest.mark.parametrize("name", PICKLES)
def test_pickles_open_and_give_the_same_values(name):
    item = pickle.loads((RELEASE / f"{name}.pickle").read_bytes())
    assert type(item) is getattr(samestep, PICKLES[name]["class"])
    released = SURFACE["classes"][type(item).__name__]
    assert [member for member in released["attributes"] if not hasattr(item, member)] == []
    again = pickle.loads(pickle.dumps(item))
    assert behaviour(item) == PICKLES[name]
    samestep.set_seed(0)
    assert behaviour(again) == PICKLES[name]


def resumed_lanes(global_batch_size):
    """The rest of the stored checkpoint's epoch, and all warnings about a batch size."""
    loader = lanes_loader()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samestep.load_checkpoint(RELEASE / "lanes.samestep", loader=loader)
        rows = rows_of(loader.steps(global_batch_size))
    # Another torch build or CPU rightly warns, so only warnings about batches count.
    return rows, [str(w.message) for w in caught if "batch" in str(w.message).lower()]


def test_a_checkpoint_with_lanes_continues_without_a_warning():
    rows, undisturbed = stored("lanes.json"), lanes_loader()
    assert resumed_lanes(6) == (rows["after"], [])
    undisturbed.set_epoch(1)
    assert rows_of(undisturbed.steps(6)) == rows["before"] + rows["after"]


def test_a_checkpoint_with_lanes_warns_of_another_global_batch():
    (warning,) = resumed_lanes(12)[1]
    assert "global batch" in warning


def test_stored_files_keep_their_bytes():
    released = stored("sha256.json")
    files = {name: (ROOT / "tests/data" / name).read_bytes() for name in released}
    assert {name: hashlib.sha256(file).hexdigest() for name, file in files.items()} == released


def test_some_test_opens_each_stored_file():
    others = [
        file
        for pattern in ("python/test_*.py", "cpp/**/*_test.cpp")
        for file in (ROOT / "tests").glob(pattern)
        if file.name != "test_compatibility.py"
    ]
    sources = "".join(file.read_text() for file in others)
    opened = set(re.findall(r'(?:FROZEN / "|"tests/data/v1/)([\w.-]+)"', sources))
    # test_formats.py continues from the state of each name in this file.
    states = json.loads((FROZEN / "continuations.json").read_text())
    opened |= {f"state-{name}.json" for name in states}
    assert {entry.name for entry in FROZEN.iterdir()} - opened == set()

    opened = {"surface.json", "pickles.json", "lanes.json", "lanes.samestep", "sha256.json"}
    opened |= {f"{name}.pickle" for name in PICKLES}
    assert {entry.name for entry in RELEASE.iterdir()} == opened
