"""Visits the objects that an object holds, without calling any code of theirs or copying them."""

import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

#: The limits of a walk: references from the root, items of one container, and objects in all.
MOST_DEPTH, MOST_ITEMS, MOST_OBJECTS = 32, 1024, 50_000
#: A container with more items than this is probably data, so its items are visited last.
_FEW = 64
_PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes, range))
_CLOSED = (ModuleType, np.ndarray, np.generic, torch.Tensor, DataLoader)
#: Objects of these packages lead to all of the process, and change under other threads.
_MACHINERY = frozenset(
    ("asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading")
)
#: The classes of these packages hold no generator, but very many functions.
_STOCK = frozenset(("abc", "builtins", "collections", "numpy", "samestep", "torch", "typing"))
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    CellType: ("cell_contents",),
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Link(NamedTuple):
    """A reference: `get(holder, key)` gives the object that it leads to at present."""

    get: Callable[[Any, Any], Any]
    holder: Any
    key: Any

    def follow(self) -> Any:
        """Returns that object, or None if the reference is gone."""
        try:
            return self.get(self.holder, self.key)
        except (AttributeError, LookupError, ValueError):
            return None


class Node(NamedTuple):
    """An object, and the first way to it that the walk found."""

    value: Any
    #: Such as ".transforms.0.rng". It is the same in every process that holds such objects.
    path: str
    links: tuple[Link, ...]
    #: Whether that way leads through a container that has items beyond the limit.
    cut: bool


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Returns an instance's own `__dict__`, without asking its `__getattr__`."""
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return own if type(own) is dict else None


def _package(kind: type) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def own_classes(kind: type) -> list[type]:
    """Returns a class and its bases, without those of Python, NumPy and torch."""
    return [base for base in kind.__mro__ if _package(base) not in _STOCK]


def is_open(value: Any) -> bool:
    """Tells whether a walk may look into the object."""
    return not issubclass(type(value), _CLOSED) and _package(type(value)) not in _MACHINERY


def _items(value: Any) -> tuple[int, Iterator[tuple[Any, Link, Any]]]:
    """Returns a container's length, and the label, link and value of its first items.

    It uses the base class's methods, because those of a subclass may load data.
    """
    if issubclass(type(value), dict):
        pairs = enumerate(list(islice(dict.items(value), MOST_ITEMS)))
        return dict.__len__(value), (
            (key if type(key) in (str, int) else f"#{i}", Link(dict.get, value, key), item)
            for i, (key, item) in pairs
            if type(item) not in _PLAIN
        )
    base: Any
    for base in (list, tuple, deque):
        if issubclass(type(value), base):
            items = enumerate(list(islice(base.__iter__(value), MOST_ITEMS)))
            get = base.__getitem__
            return base.__len__(value), (
                (i, Link(get, value, i), item) for i, item in items if type(item) not in _PLAIN
            )
    return 0, iter(())


def _members(value: Any) -> Iterator[tuple[str, Link]]:
    """Yields the references that an object has other than as a container."""
    kind = type(value)
    if issubclass(kind, type):
        for base in own_classes(value):
            yield from ((name, Link(_class_attribute, base, name)) for name in list(vars(base)))
        return
    yield from ((name, Link(getattr, value, name)) for name in _ATTRIBUTES.get(kind, ()))
    if own := attributes_of(value):
        yield from ((name, Link(dict.get, own, name)) for name in list(own))
    if _package(kind) != "builtins":
        for base in kind.__mro__[:-1]:
            for name, member in vars(base).items() if "__slots__" in vars(base) else ():
                if type(member) is MemberDescriptorType:
                    yield name, Link(MemberDescriptorType.__get__, member, value)
        yield "__class__", Link(_type_of, value, None)


def _class_attribute(kind: type, name: str) -> Any:
    return vars(kind).get(name)


def _type_of(value: Any, _: None) -> type:
    return type(value)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from _names_in(inner)


def _is_the_programs(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of a module that is neither Python's nor an installed one."""
    package = str(scope.get("__name__")).partition(".")[0]
    stock = package in _STOCK or package in sys.stdlib_module_names
    return package == "__main__" or not (stock or str(scope.get("__file__")).startswith(_INSTALLED))


def named_globals(function: FunctionType, kinds: tuple[type, ...]) -> Iterator[Node]:
    """Yields the globals that a function names, also as attributes of the program's modules.

    Of a library's function it yields only instances of `kinds`, since the rest leads everywhere.
    """
    scope = function.__globals__
    if str(scope.get("__name__")).partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
        return
    names = list(dict.fromkeys(_names_in(function.__code__)))
    modules = (vars(found) for name in names if type(found := scope.get(name)) is ModuleType)
    for own in (scope, *filter(_is_the_programs, modules)):
        # A worker that is spawned has the main module under another name.
        module = str(own.get("__name__")).replace("__mp_main__", "__main__")
        follows = _is_the_programs(own)
        for name in (name for name in names if name in own):
            if follows or issubclass(type(own[name]), kinds):
                yield Node(own[name], f"{module}:{name}", (Link(dict.get, own, name),), False)


def walk(root: Any, closed: tuple[type, ...] = (), with_globals: bool = False) -> Iterator[Node]:
    """Yields `root` and what it holds, each object once, the nearest first.

    It follows attributes, class attributes, dicts, lists, tuples, deques, closures, default
    arguments, bound methods and partials. It does not follow sets, whose order differs between
    processes. Instances of `closed` are yielded, but not entered. `with_globals` makes it go on,
    after all that, to what named_globals() finds. A global that is None is yielded too.
    """
    near, far, functions = deque([Node(root, "", (), False)]), deque[Node](), deque[FunctionType]()
    seen = {id(root)}

    def is_new(value: Any) -> bool:
        return type(value) not in _PLAIN and id(value) not in seen

    for _ in range(MOST_OBJECTS):
        while functions and not (near or far):
            for node in named_globals(functions.popleft(), closed):
                if node.value is None or is_new(node.value):
                    seen.add(id(node.value))
                    near.append(node)
        if not (near or far):
            return
        yield (node := near.popleft() if near else far.popleft())
        deep = len(node.links) == MOST_DEPTH
        if deep or issubclass(type(node.value), closed) or not is_open(node.value):
            continue
        if with_globals and type(node.value) is FunctionType:
            functions.append(node.value)
        size, items = _items(node.value)
        members = ((name, link, link.follow()) for name, link in _members(node.value))
        # Data must not use up the walk before it reaches a transform that lies deeper.
        for queue, found in ((far if size > _FEW else near, items), (near, members)):
            for label, link, item in found if len(queue) < MOST_OBJECTS else ():
                if is_new(item):
                    seen.add(id(item))
                    cut = node.cut or (found is items and size > MOST_ITEMS)
                    queue.append(Node(item, f"{node.path}.{label}", (*node.links, link), cut))
