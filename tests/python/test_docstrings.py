"""Everything public has a docstring that describes its arguments, and its examples are true."""

import ast
import doctest
import inspect
import re
from itertools import pairwise

import pytest
import torch
from torch.utils.data import DataLoader

import public
import samestep
from samestep import _native

#: Users only get these from samestep, so their constructors' parameters are private.
NOT_CONSTRUCTED = {"Accumulation", "PreparedLoader", "ReproducibilityWarning", "Step", "Steps"}
EXPORTS = {name: getattr(samestep, name) for name in samestep.__all__}
CALLABLES = {name: item for name, item in EXPORTS.items() if callable(item)}
# The members of this class are Lightning's hooks, so only its own docstring counts.
CALLABLES["LightningStrategy"] = samestep.LightningStrategy
CLASSES = {name: item for name, item in EXPORTS.items() if inspect.isclass(item)}


def methods_and_properties():
    """The public ones that samestep defines, in a public class or in a private base of one."""
    found = {}
    for name, kind in CLASSES.items():
        for member in dir(kind):
            item = inspect.getattr_static(kind, member)
            function = item.fget if isinstance(item, property) else item
            function = getattr(function, "__func__", function)
            ours = inspect.isfunction(function) and function.__module__.startswith("samestep.")
            if ours and not member.startswith("_"):
                found[f"{name}.{member}"] = item if isinstance(item, property) else function
    return found


PUBLIC = {**CALLABLES, **methods_and_properties()}
FUNCTIONS = {name: item for name, item in PUBLIC.items() if inspect.isfunction(item)}


def docstring(name):
    """Its own docstring; inspect.getdoc() would fall back on that of a base class in torch."""
    text = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    # Dataclasses and named tuples without a docstring get their signature as one.
    return "" if text.startswith(f"{name}(") else text


def section(name, title):
    found = re.search(rf"^{title}:\n((?:(?: .*)?\n)*)", docstring(name) + "\n", re.M)
    return found[1] if found else ""


def entries(name, title):
    return set(re.findall(r"^    \*{0,2}(\w+): \S", section(name, title), re.M))


@pytest.mark.parametrize("name", PUBLIC)
def test_it_has_a_docstring(name):
    assert docstring(name)


def test_constants_have_a_docstring():
    # Python drops the string that follows an assignment, but editors show it.
    body = ast.parse(inspect.getsource(_native)).body
    documented = {
        ast.unparse(node.targets[0])
        for node, following in pairwise(body)
        if isinstance(node, ast.Assign)
        and isinstance(following, ast.Expr)
        and isinstance(following.value, ast.Constant)
    }
    assert EXPORTS.keys() - CALLABLES.keys() <= documented


@pytest.mark.parametrize("name", sorted({*CALLABLES, *FUNCTIONS} - NOT_CONSTRUCTED))
def test_args_lists_exactly_the_parameters(name):
    parameters = set(inspect.signature(PUBLIC[name]).parameters) - {"self", "cls"}
    # The parameters of a record are its fields, which are described once, as attributes.
    title = "Attributes" if public.fields(PUBLIC[name]) else "Args"
    assert entries(name, title) == parameters


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_result_is_described(name):
    returns = inspect.signature(PUBLIC[name]).return_annotation is not None
    assert bool(section(name, "Returns")) == returns


@pytest.mark.parametrize("name", CLASSES)
def test_attributes_are_described(name):
    members = public.members(public.instances()[name])
    assert entries(name, "Attributes") == {m for m in members if f"{name}.{m}" not in PUBLIC}


@pytest.mark.parametrize("name", CALLABLES)
def test_it_has_an_example(name):
    assert ">>> " in section(name, "Example")


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>> " in docstring(name)])
def test_the_example_is_true(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # These are the imports that the package's docstring tells readers to assume.
    names = {"samestep": samestep, "torch": torch, "DataLoader": DataLoader}
    example = doctest.DocTestParser().get_doctest(docstring(name), names, name, None, 0)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert result.failed == 0, "".join(report)
