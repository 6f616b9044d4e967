"""Lets torch.distributed.checkpoint load a state that has other fields than the loader's own.

It asks the loader for its present state, and reads just the fields that this has. So it would pass
over a saved field such as "open" or "changes", and raise for one that an older state lacks.
"""

import sys
from functools import cache, wraps
from typing import Any

from samestep._order.state import OPTIONAL_FIELDS, REQUIRED_FIELDS

_PLANNERS = "torch.distributed.checkpoint.default_planner"


def _take_saved_fields(value: Any, prefix: str, saved: Any) -> None:
    if isinstance(value, dict) and all(name in value for name in REQUIRED_FIELDS):
        for name in OPTIONAL_FIELDS:
            value.pop(name, None)
            if prefix + name in saved:
                value[name] = None
    elif isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _take_saved_fields(item, f"{prefix}{key}.", saved)


@cache
def _wrap(planner: Any) -> None:
    stock = planner.set_up_planner

    @wraps(stock)
    def set_up_planner(
        own: Any, state_dict: Any, metadata: Any = None, *args: Any, **more: Any
    ) -> Any:
        if metadata is not None and own.flatten_state_dict:
            _take_saved_fields(state_dict, "", metadata.state_dict_metadata)
        return stock(own, state_dict, metadata, *args, **more)

    planner.set_up_planner = set_up_planner


def prepare_for_dcp() -> None:
    """Call it whenever a state is taken, since a load begins with that."""
    if (module := sys.modules.get(_PLANNERS)) is not None:
        _wrap(module.DefaultLoadPlanner)
