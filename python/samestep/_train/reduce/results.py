"""Reads what the caller's functions return. csrc/train/reduce/scores.h checks the values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

#: The forms of a result. The numbers equal those in C++.
_LOSS, _PAIR, _NAMED = range(3)


class Score(NamedTuple):
    """A loss function's result, with its tensors and its plain numbers apart."""

    form: int
    tensors: dict[str, torch.Tensor]
    numbers: dict[str, float]


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        return None


def score_of(result: Any) -> Score:
    """Accepts a loss, `(loss, weight)` or a dict, and raises TypeError for anything else."""
    if isinstance(result, Mapping):
        form, values = _NAMED, dict(result)
    elif isinstance(result, (tuple, list)) and len(result) == 2:
        form, values = _PAIR, {"loss": result[0], "weight": result[1]}
    else:
        form, values = _LOSS, {"loss": result}
    score = Score(form, {}, {})
    for name, value in values.items():
        tensor = isinstance(value, torch.Tensor)
        if isinstance(name, str) and tensor and (name != "weight" or value.numel() == 1):
            score.tensors[name] = value
        elif isinstance(name, str) and name != "loss" and (number := _number(value)) is not None:
            score.numbers[name] = number
        elif form == _NAMED:
            raise TypeError(
                "backward: a dict must map names to a loss tensor and to numbers; got "
                f"{name!r:.40}: {value!r:.80}. Return its mean, or leave it out."
            )
        else:
            raise TypeError(
                "backward: the function must return a loss tensor, or that and a number as its "
                f"weight; got {result!r:.80}. Return loss, (loss, weight) or a dict."
            )
    return score


def encoding_of(result: Any) -> list[torch.Tensor]:
    """Accepts a tensor or a tuple of them, and raises TypeError for anything else."""
    parts = list(result) if isinstance(result, (tuple, list)) else [result]
    if not all(isinstance(part, torch.Tensor) for part in parts):
        raise TypeError(
            f"backward_joint: encode must return a tensor or a tuple of them; got {result!r:.80}. "
            "Return the embeddings, and labels as a tensor."
        )
    return parts
