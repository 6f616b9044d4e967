"""Python values as JSON and named tensors, and back. Decoding builds only the types listed here."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep._base.dtensors import is_distributed, leads_its_copies, local, offsets_of
from samestep._native import PieceFields

# torch.Size must come before tuple: it is a subclass, and would otherwise come back as a tuple.
_SEQUENCES = {kind.__name__.lower(): kind for kind in (torch.Size, list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}


class Encoder:
    """Turns values into JSON nodes, and collects their tensors by name in `tensors`.

    Of a DTensor it collects this rank's piece, in `pieces`. Each node is a JSON object whose first
    field names its type.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.pieces: dict[str, PieceFields] = {}

    def encode(self, value: Any, path: str) -> dict[str, Any]:
        """Returns the node for a value. `path` names its tensors, and the value in an error."""
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcSUMm":
            data = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"numpy": self._tensor(data, path), "dtype": value.dtype.str, "shape": shape}
        for kind, node in _SCALARS:
            if isinstance(value, kind):
                return node(value)
        if isinstance(value, deque):
            return {"deque": self.encode(list(value), path), "maxlen": value.maxlen}
        for tag, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {tag: [self.encode(item, f"{path}/{i}") for i, item in enumerate(value)]}
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        raise TypeError(
            "save_checkpoint: a checkpoint holds tensors and plain values; "
            f"{path.partition('/')[2]} is a {type(value).__name__}. Pass numbers, strings, lists "
            "or dicts, or give the object state_dict() and load_state_dict()."
        )

    def _mapping(self, value: Mapping[Any, Any], path: str) -> dict[str, Any]:
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        encode = self.encode
        pairs = [[encode(k, f"{path}/key"), encode(v, f"{path}/{k}")] for k, v in value.items()]
        node: dict[str, Any] = {tag: pairs}
        # A module's state has its layers' versions in `_metadata`, which they consult as they load.
        if isinstance(value, OrderedDict) and hasattr(value, "_metadata"):
            node["metadata"] = self.encode(value._metadata, f"{path}/metadata")
        if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
            node["default"] = getattr(value.default_factory, "__name__", None)
        return node

    def _tensor(self, value: torch.Tensor, path: str) -> dict[str, Any]:
        if value.is_sparse:
            parts = [value._indices(), value._values(), value.shape, value.is_coalesced()]
            return {"sparse": self.encode(parts, path)}
        path = path.encode(errors="backslashreplace").decode()
        # A path such as "values/x" already names the entry with the JSON, so the tensor needs
        # another.
        path += "/tensor" if path.count("/") == 1 else ""
        # Different items can have one path, as those of {1: a, "1": b} do.
        while path in self.tensors or path in self.pieces:
            path += "'"
        if is_distributed(value):
            box = list(value.shape), offsets_of("save_checkpoint", value)
            self.pieces[path] = local(value).detach(), *box, leads_its_copies(value)
            return {"tensor": path}
        self.tensors[path] = value.detach()
        # Record how the dimensions lie in memory. Strides decide which kernels an optimizer uses,
        # so a tensor that came back contiguous could change the bits of a resumed run.
        dense = not value.is_contiguous() and value.layout == torch.strided
        order = sorted(range(value.dim()), key=lambda d: -value.stride()[d]) if dense else None
        return {"tensor": path} if order is None else {"tensor": path, "layout": order}


_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, set, int, float)}
_SCALARS: list[tuple[type, Callable[[Any], dict[str, Any]]]] = [
    (type(None), lambda value: {"none": 1}),
    (bool, lambda value: {"bool": int(value)}),
    (int, lambda value: {"int": int.__repr__(value)}),
    (float, lambda value: {"float": float.__repr__(value)}),
    (complex, lambda value: {"complex": [repr(value.real), repr(value.imag)]}),
    (str, lambda value: {"str": str.__str__(value)}),
    (bytes, lambda value: {"bytes": base64.b64encode(value).decode()}),
    (PurePath, lambda value: {"path": str(value)}),
    (torch.dtype, lambda value: {"dtype": str(value).removeprefix("torch.")}),
    (torch.device, lambda value: {"device": str(value)}),
]
_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "none": lambda body: None,
    "bool": bool,
    "int": int,
    "float": float,
    "complex": lambda body: complex(float(body[0]), float(body[1])),
    "str": str,
    "bytes": base64.b64decode,
    "path": Path,
    "dtype": _DTYPES.__getitem__,
    "device": torch.device,
}


class Stored(NamedTuple):
    """A tensor that is still in the file."""

    #: A meta tensor with its dtype, shape and strides.
    form: torch.Tensor
    #: Copies its contents into a tensor of that shape, or this rank's piece into a DTensor.
    read_into: Callable[[torch.Tensor], None]

    def read(self, device: torch.device | str = "cpu") -> torch.Tensor:
        self.read_into(tensor := torch.empty_like(self.form, device=device))
        return tensor

    def read_like(self, model: Any) -> torch.Tensor:
        """Reads it divided as `model` is, if that is a DTensor of its shape, and else whole."""
        if not (is_distributed(model) and model.shape == self.form.shape):
            return self.read()
        self.read_into(tensor := torch.empty_like(model, dtype=self.form.dtype))
        return tensor


def _inside(own: Any, key: Any) -> Any:
    """Returns what a container has under a key or an index, or None."""
    if isinstance(own, Mapping):
        return own.get(key)
    fits = isinstance(own, (list, tuple)) and isinstance(key, int) and 0 <= key < len(own)
    return own[key] if fits else None


def _decode_mapping(
    node: Any, tag: str, tensors: Mapping[str, Stored], leave: int | None, own: Any
) -> Any:
    inside = leave - 1 if leave else None
    keyed = ((decode(key, tensors), item) for key, item in node[tag])
    items = {key: decode(item, tensors, inside, _inside(own, key)) for key, item in keyed}
    if "default" in node:
        return defaultdict(_FACTORIES[node["default"]], items)
    mapping = _MAPPINGS[tag](items)
    if "metadata" in node:
        mapping._metadata = decode(node["metadata"], tensors)
    return mapping


def decode(
    node: Any, tensors: Mapping[str, Stored], leave: int | None = None, own: Any = None
) -> Any:
    """Returns the value of a node. Tensors that lie `leave` dicts deep stay `Stored`.

    Where `own`, a value of the same structure, has a DTensor, the result has one too.
    A malformed node may raise any Exception. The caller turns that into an error that names the
    entry.
    """
    tag, body = next(iter(node.items()))
    if tag in _PARSERS:
        return _PARSERS[tag](body)
    if tag in _SEQUENCES:
        items = [decode(item, tensors, own=_inside(own, i)) for i, item in enumerate(body)]
        return _SEQUENCES[tag](items)
    if tag in _MAPPINGS:
        return _decode_mapping(node, tag, tensors, leave, own)
    if tag == "deque":
        return deque(decode(body, tensors), node["maxlen"])
    if tag == "sparse":
        *parts, coalesced = decode(body, tensors)
        return torch.sparse_coo_tensor(*parts, check_invariants=True, is_coalesced=coalesced)
    if tag == "numpy":
        data, dtype = decode(body, tensors).numpy(), np.dtype(str(node["dtype"]))
        shape = node["shape"] or ()
        if dtype.kind not in "biufcSUMm" or data.nbytes < dtype.itemsize * math.prod(shape):
            raise ValueError(f"{data.nbytes} bytes are no such array of {dtype}")
        array: Any = np.ndarray(shape, dtype, data if data.size else None)
        return array[()] if node["shape"] is None else array
    if tag != "tensor":
        raise ValueError(f"there is no type {tag!r}")
    stored = tensors[body]
    if "layout" in node:
        shape, kind = stored.form.shape, stored.form.dtype
        form = torch.empty_permuted(shape, node["layout"], dtype=kind, device="meta")
        stored = stored._replace(form=form)
    return stored if leave == 0 else stored.read_like(own)
