"""Shares the metrics that TRL notes as it computes the loss of each batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from samestep._distributed.group import Group


def notes_metrics(trainer: Any) -> bool:
    return hasattr(trainer, "_total_train_tokens") and hasattr(trainer, "_metrics")


def noted_so_far(trainer: Any) -> dict[str, Any]:
    """Returns a copy of what TRL has noted in training since its last log, for a checkpoint."""
    if not notes_metrics(trainer):
        return {}
    metrics = {name: list(map(float, own)) for name, own in trainer._metrics["train"].items()}
    return {"tokens": int(trainer._total_train_tokens), "metrics": metrics}


def take_noted(trainer: Any, noted: dict[str, Any]) -> None:
    """Puts back what noted_so_far() gave."""
    if noted and notes_metrics(trainer):
        trainer._total_train_tokens = noted["tokens"]
        trainer._metrics["train"].clear()
        trainer._metrics["train"].update(noted["metrics"])


@contextmanager
def metrics_shared(
    trainer: Any, group: Group, mode: str, interleaved: bool = False, counts: bool = True
) -> Iterator[None]:
    """Gives every rank what all ranks note within the block, in the sequence of their batches.

    It is collective. `mode` is "train" or "eval". Unless this rank's batch `counts`, its notes are
    dropped.
    """
    if not notes_metrics(trainer):
        yield
        return
    metrics, before = trainer._metrics[mode], trainer._total_train_tokens
    earlier = dict(metrics)
    metrics.clear()
    yield
    ranks = group.gather((dict(metrics) if counts else {}, trainer._total_train_tokens - before))
    metrics.clear()
    metrics.update(earlier)
    for name in dict.fromkeys(name for own, _ in ranks for name in own):
        noted = [pair for own, _ in ranks for pair in enumerate(own.get(name, []))]
        in_turn = sorted(noted, key=lambda pair: pair[0]) if interleaved else noted
        metrics.setdefault(name, []).extend(value for _, value in in_turn)
    trainer._total_train_tokens = before + sum(tokens for _, tokens in ranks)
    metrics["num_tokens"] = [trainer._total_train_tokens]
