"""Keeps a ReduceLROnPlateau right across a resume, or warns.

Lightning saves its checkpoints before such a scheduler takes its step, and leaves that step out
after a resume, because the checkpoint lacks the metric. So the metric is added to the checkpoint.
"""

from collections.abc import Iterator
from typing import Any

from samestep._warning import warn


def _plateaus(trainer: Any) -> Iterator[tuple[int, Any]]:
    return ((i, c) for i, c in enumerate(trainer.lr_scheduler_configs) if c.reduce_on_plateau)


class Plateaus:
    """Follows the schedulers of one Trainer."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        #: For each scheduler, its count as the last step began, and its metric before validation.
        self._counts: dict[int, int] = {}
        self._before: dict[int, Any] = {}
        #: The epoch in the middle of which the run was resumed.
        self._partial_epoch: int | None = None

    def begin_step(self) -> None:
        self._counts = {i: config.scheduler.last_epoch for i, config in _plateaus(self._trainer)}
        # Lightning also leaves out the step at the end of the epoch that it has resumed in.
        if self._counts:
            self._trainer.fit_loop._restarting = False

    def begin_validation(self) -> None:
        trainer = self._trainer
        self._before = {i: trainer.callback_metrics.get(c.monitor) for i, c in _plateaus(trainer)}

    def due(self) -> dict[int, float | None]:
        """Returns the metric for each scheduler that is yet to step; None if it is not final."""
        trainer, due = self._trainer, {}
        epochs = trainer.fit_loop.epoch_progress.current
        for i, config in _plateaus(trainer):
            by_step = config.interval == "step"
            number = trainer.fit_loop.batch_idx if by_step else trainer.current_epoch
            reached = (by_step or trainer.is_last_batch) and (number + 1) % config.frequency == 0
            if reached and config.scheduler.last_epoch == self._counts.get(i):
                value = trainer.callback_metrics.get(config.monitor)
                validated = trainer.validating and value is not self._before.get(i)
                final = validated or epochs.processed > epochs.completed
                if value is not None or not final:
                    due[i] = float(value) if final else None
        return due

    def resume(self, due: dict[int, float | None], mid_epoch: bool) -> None:
        """Takes the steps that due() reported in the saved run."""
        self._partial_epoch = self._trainer.current_epoch if mid_epoch else None
        for i, config in _plateaus(self._trainer):
            if due.get(i) is not None:
                self._trainer.lightning_module.lr_scheduler_step(config.scheduler, due[i])
            elif i in due:
                warn(
                    f"samestep: the checkpoint was saved before {config.monitor!r} was final, so "
                    "ReduceLROnPlateau misses a step that the unbroken run took. Resume from a "
                    "checkpoint that was saved at the end of a validation or of an epoch."
                )

    def note_epoch_means(self, names: list[str]) -> None:
        """Takes the names that a training step has logged with `on_epoch=True`."""
        if self._partial_epoch != self._trainer.current_epoch:
            return
        for _, config in _plateaus(self._trainer):
            if config.monitor.removesuffix("_epoch") in names:
                self._partial_epoch = None
                warn(
                    f"samestep: ReduceLROnPlateau follows {config.monitor!r}, a mean over the "
                    "epoch, which after a resume in mid-epoch lacks the earlier steps. Follow a "
                    "metric of the validation, or resume from an epoch's end."
                )
