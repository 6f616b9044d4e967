"""Carries a state dict to the C++ checks, and back."""

import json
import operator
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from samestep._native import ops

REQUIRED_FIELDS = "version", "epoch", "position", "size", "seed", "order"
OPTIONAL_FIELDS = "digest", "changes", "data", "samples", "open", "shuffles", "kernels"


def damaged(problem: str) -> ValueError:
    return ValueError(
        f"load_state_dict: the state is damaged: {problem}. Load a state as state_dict() gave it."
    )


def _field(name: str, value: Any) -> int | str:
    """Returns a field as an int or a str.

    A state that another library has stored may come back with its integers as floats, arrays or
    tensors. A float above 2^53 is refused, since it may have been rounded.
    """
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    with suppress(TypeError):
        if not isinstance(value, bool):
            return operator.index(value)
    raise damaged(f"its {name} must be an integer or a string; got {value!r:.80}")


def parse_state(state: Any) -> tuple[dict[str, Any], str]:
    """Returns the state with each field in its own type, and the JSON of those that C++ knows."""
    if isinstance(state, (str, bytes)):
        try:
            state = json.loads(state.removeprefix("\ufeff") if isinstance(state, str) else state)
        except (ValueError, RecursionError) as error:
            raise damaged(f"it is not JSON ({error})") from None
    if not isinstance(state, Mapping):
        raise TypeError(
            f"load_state_dict: the state must be a dict or its JSON; got {state!r:.80}. Load a "
            "state as state_dict() gave it."
        )
    names = *REQUIRED_FIELDS, *OPTIONAL_FIELDS
    fields = {name: _field(name, state[name]) for name in names if state.get(name) is not None}
    text = ops._parse_state(json.dumps(fields))
    return {**state, **json.loads(text)}, text
