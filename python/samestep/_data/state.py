"""Carries a state dict to the C++ checks, and back."""

import json
import operator
from collections.abc import Mapping
from typing import Any

from samestep._native import ops

_CHECKED = ("version", "epoch", "position", "size", "seed", "order", "digest")


def _field(name: str, value: Any) -> int | str:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(
        f"load_state_dict: the state is damaged: its {name} must be an integer or a string; got "
        f"{value!r:.80}. Load a state as state_dict() gave it."
    )


def checked(
    state: Any, own: dict[str, Any] | None = None, explicit_seed: bool = False
) -> dict[str, Any]:
    """The state with its fields in their own types, if it is whole and belongs to `own`'s order."""
    if isinstance(state, (str, bytes)):
        try:
            state = json.loads(state.removeprefix("\ufeff") if isinstance(state, str) else state)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"load_state_dict: the state is damaged: it is not JSON ({error}). Load a state as "
                "state_dict() gave it."
            ) from None
    if not isinstance(state, Mapping):
        raise TypeError(
            f"load_state_dict: the state must be a dict or its JSON; got {state!r:.80}. Load a "
            "state as state_dict() gave it."
        )
    fields = {name: _field(name, state[name]) for name in _CHECKED if state.get(name) is not None}
    text = ops._checked_state(
        json.dumps(fields), None if own is None else json.dumps(own), explicit_seed
    )
    return {**state, **json.loads(text)}
