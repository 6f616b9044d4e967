"""Reads what checkpoints without a stage of the loop hold about a ReduceLROnPlateau.

Lightning itself resumes from those. It leaves out the step that such a scheduler was about to take,
so they have that step's metric, or None if it was not final.
"""

from typing import Any

from samestep._base.warning import warn

#: The key under which such a checkpoint has the metric of each scheduler, by its number.
KEY = "samestep_plateaus"


def take_due_steps(trainer: Any, due: dict[int, float | None]) -> None:
    for i, config in enumerate(trainer.lr_scheduler_configs):
        if due.get(i) is not None:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, due[i])
        elif i in due:
            warn(
                f"samestep: the checkpoint was saved before {config.monitor!r} was final, so "
                "ReduceLROnPlateau misses a step that the unbroken run took. Resume from a "
                "checkpoint that was saved at the end of a validation or of an epoch."
            )


def allow_steps(trainer: Any) -> None:
    """Lightning would also leave out the step at the end of the epoch that it has resumed in."""
    if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
        trainer.fit_loop._restarting = False
