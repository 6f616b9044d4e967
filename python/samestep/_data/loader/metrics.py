"""gather_for_metrics over nested values. C++ decides which rows count."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from samestep._base.nested import children, map_tensors, rebuilt
from samestep._distributed.group import Group
from samestep._native import ops
from samestep._order.layout import Layout, Rules


def _is_column(value: Any) -> bool:
    """Tells whether a value is a column, with one row for each sample, or else a container.

    Tensors and arrays are columns. So is a list, unless it holds tensors or arrays that have rows
    of their own. A tuple is a container if it holds only columns and dicts.
    """
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return True
    if type(value) not in (list, tuple):
        return False
    items = [item for item in value if item is not None]
    if type(value) is tuple:
        return not items or not all(_is_column(item) or isinstance(item, dict) for item in items)
    return not any(isinstance(item, (torch.Tensor, np.ndarray)) and item.ndim > 0 for item in items)


def _columns(value: Any, found: list[Any]) -> str:
    """Adds the columns to `found`, and describes the structure, for ranks to compare."""
    items = None if _is_column(value) else children(value)
    if items is not None:
        inside = (f"{key}: {_columns(item, found)}" for key, item in items.items())
        return f"({', '.join(inside)})"
    if value is None:
        return "none"
    found.append(value)
    return "tensor" if isinstance(value, torch.Tensor) else "objects"


def _replace(value: Any, gathered: list[Any]) -> Any:
    """Returns `value` with each column replaced by the next of `gathered`, as _columns() walks."""
    items = None if _is_column(value) else children(value)
    if items is not None:
        return rebuilt(value, {key: _replace(item, gathered) for key, item in items.items()})
    return None if value is None else gathered.pop(0)


def _rows(column: Any) -> int:
    """Returns a column's length, or -1 for a scalar."""
    return len(column) if _is_column(column) and getattr(column, "ndim", 1) > 0 else -1


def _gather(group: Group, column: Any, kept: int) -> Any:
    """Joins the first `kept` rows of every rank's column. Collective."""
    if isinstance(column, torch.Tensor):
        return ops._gather_rows(group.name, "gather_for_metrics", torch.atleast_1d(column)[:kept])
    if isinstance(column, np.ndarray):
        return np.concatenate(group.gather(np.atleast_1d(column)[:kept]))
    return _gather_objects(group, list(column if _is_column(column) else [column])[:kept])


def _gather_objects(group: Group, rows: list[Any]) -> list[Any]:
    # A pickled tensor returns to the device that it came from, which would be another rank's GPU.
    own = map_tensors(lambda tensor: tensor.detach().cpu(), rows)
    return [item for items in group.gather(own) for item in items]


def gather_for_metrics(
    group: Group, rows_to_keep: Callable[[list[int], str], list[int]], value: Any, as_objects: bool
) -> Any:
    """Collective. `rows_to_keep` is as in csrc/data/loader/metrics.h."""
    if as_objects:
        (kept,) = rows_to_keep([len(value)], "objects")
        return _gather_objects(group, list(value)[:kept])
    columns: list[Any] = []
    form = ascii(_columns(value, columns))
    counts = rows_to_keep([_rows(column) for column in columns], form)
    return _replace(value, [_gather(group, *pair) for pair in zip(columns, counts, strict=True)])


def real_rows(rules: Rules, layout: Layout, positions: int, samples: int) -> int:
    """Returns how many of all ranks' rows of a padded last step are real, 0 if all are, or else -1.

    `positions` are those that are left, and `samples` those of this rank's last batch. With lanes
    the padding may lie anywhere among the ranks, which one number cannot tell.
    """
    if rules.drop_last or rules.lanes:
        return -1
    return positions % layout.step_size * (samples if rules.batched else 1)
