"""gather_for_metrics over nested values. C++ decides which rows count."""

from typing import Any

import numpy as np
import torch

from samestep._group import Group
from samestep._native import HandedHandle, ops
from samestep._nested import children, map_tensors, rebuilt


def _is_column(value: Any) -> bool:
    """Whether it has one row for each sample, in place of being a container of such values."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return True
    if type(value) not in (list, tuple):
        return False
    items = [item for item in value if item is not None]
    if type(value) is tuple:
        return not items or not all(_is_column(item) or isinstance(item, dict) for item in items)
    return not any(isinstance(item, (torch.Tensor, np.ndarray)) and item.ndim > 0 for item in items)


def _columns(value: Any, found: list[Any]) -> str:
    """Collects the columns, and describes the structure around them."""
    items = None if _is_column(value) else children(value)
    if items is not None:
        inside = (f"{key}: {_columns(item, found)}" for key, item in items.items())
        return f"({', '.join(inside)})"
    if value is None:
        return "none"
    found.append(value)
    return "tensor" if isinstance(value, torch.Tensor) else "objects"


def _replace(value: Any, gathered: list[Any]) -> Any:
    items = None if _is_column(value) else children(value)
    if items is not None:
        return rebuilt(value, {key: _replace(item, gathered) for key, item in items.items()})
    return None if value is None else gathered.pop(0)


def _rows(column: Any) -> int:
    return len(column) if _is_column(column) and getattr(column, "ndim", 1) > 0 else -1


def _gather(group: Group, column: Any, kept: int) -> Any:
    if isinstance(column, torch.Tensor):
        return ops._gather_rows(group.name, "gather_for_metrics", torch.atleast_1d(column)[:kept])
    if isinstance(column, np.ndarray):
        return np.concatenate(group.gather(np.atleast_1d(column)[:kept]))
    return _gather_objects(group, list(column if _is_column(column) else [column])[:kept])


def _gather_objects(group: Group, rows: list[Any]) -> list[Any]:
    own = map_tensors(lambda tensor: tensor.detach().cpu(), rows)
    return [item for items in group.gather(own) for item in items]


def gather_for_metrics(group: Group, last: HandedHandle, value: Any, as_objects: bool) -> Any:
    if as_objects:
        (kept,) = last.rows_to_keep(group.name, [len(value)], "objects")
        return _gather_objects(group, list(value)[:kept])
    columns: list[Any] = []
    form = ascii(_columns(value, columns))
    counts = last.rows_to_keep(group.name, [_rows(column) for column in columns], form)
    return _replace(value, [_gather(group, *pair) for pair in zip(columns, counts, strict=True)])
