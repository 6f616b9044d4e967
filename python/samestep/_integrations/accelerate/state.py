"""What samestep adds to the folder of an Accelerator's save_state(), and how it resumes from one.

Scripts often save on the main process alone, so a save never communicates.
"""

import copy
import json
import math
import operator
import os
import secrets
import warnings
from pathlib import Path
from typing import Any

import torch

from samestep._base.checks import path_of
from samestep._base.warning import warn
from samestep._integrations.accelerate.loader import LoopLoader
from samestep._integrations.accelerate.loop import Loop
from samestep._integrations.trained import differing, digests_of, trained_tensors
from samestep._native import ops

FILE, VERSION = "samestep.json", 1


def _loaders(accelerator: Any) -> list[LoopLoader]:
    return [one for one in accelerator._dataloaders if isinstance(one, LoopLoader)]


def _journal(folder: Path, saved: dict[str, Any]) -> tuple[bytes, int, str]:
    return path_of("save_state", folder / FILE), saved["journal"], "loader"


def save(loop: Loop, folder: Path) -> None:
    """Call it once accelerate has written its own files."""
    accelerator, loaders = loop.accelerator, _loaders(loop.accelerator)
    each_node = accelerator.project_configuration.save_on_each_node
    if not (accelerator.is_local_main_process if each_node else accelerator.is_main_process):
        return
    trained = (trained_tensors(model, accelerator._optimizers) for model in accelerator._models)
    saved = {
        "version": VERSION,
        "ranks": loop.group.size,
        "platform": json.loads(ops._platform()),
        "loaders": [loader.saved() for loader in loaders],
        "digests": list(map(digests_of, trained)),
        "journal": secrets.randbits(56),
    }
    (partial := folder / f"{FILE}.{loop.group.rank}.partial").write_text(json.dumps(saved))
    os.replace(partial, folder / FILE)
    for loader in [one for one in loaders if one.trained][:1] if loop.group.rank == 0 else ():
        loader.prepared._progress.handle.begin_journal(_journal(folder, saved), True)


def _without_our_file(accelerator: Any, folder: Path) -> list[dict[str, Any] | None]:
    """Returns the states that accelerate has saved for loaders that samestep had prepared."""
    found: list[dict[str, Any] | None] = []
    for number in range(len(_loaders(accelerator))):
        file = folder / ("dl_state_dict.bin" if number == 0 else f"dl_state_dict_{number}.bin")
        state = torch.load(file, weights_only=True) if file.exists() else {}
        found.append({"state": state} if "position" in state else None)
    if not any(found):
        warn(
            f"samestep: {folder} has no {FILE}, so it was saved without samestep or cut short. The "
            "place in the data is only what the script works out, which repeats or skips samples. "
            "Resume from a whole checkpoint."
        )
    return found


def _read(folder: Path) -> dict[str, Any]:
    try:
        saved = json.loads((folder / FILE).read_bytes())
        # A tool that has turned this number into text or a fraction has done so with all.
        version = operator.index(saved["version"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"load_state: {folder / FILE} is damaged: {error}. Resume from another checkpoint."
        ) from None
    if version != VERSION:
        raise ValueError(
            f"load_state: {folder / FILE} has version {version}, and this samestep reads version "
            f"{VERSION}. Upgrade samestep."
        )
    return saved  # type: ignore[no-any-return]


def load(loop: Loop, folder: Path, schedules: list["Schedule"]) -> None:
    """Call it once accelerate has loaded its own files. Collective."""
    accelerator, group, loaders = loop.accelerator, loop.group, _loaders(loop.accelerator)
    with group.failing_together("load_state"):
        saved = _read(folder) if (folder / FILE).exists() else {}
        states = saved["loaders"] if saved else _without_our_file(accelerator, folder)
        if any(states[len(loaders) :]):
            raise ValueError(
                f"load_state: {folder} has the states of {len(states)} loaders, and this "
                f"accelerator has {len(loaders)}. Prepare the loaders before you call load_state."
            )
        changes: list[str | None] = [*ops._changed_platform(json.dumps(saved.get("platform", {})))]
        for loader, state in zip(loaders, states, strict=False):
            changes += loader.load(state) if state else []
        for model, digests in zip(accelerator._models, saved.get("digests", ()), strict=False):
            if loop.options["check"] and (lost := differing(model, digests)):
                raise ValueError(
                    f"load_state: {len(lost)} of the trained tensors are not as they were when "
                    f"{folder} was saved, such as {lost[0]}. Look at any hooks that save and load "
                    "the model. To go on anyway, prepare with check=False."
                )
        if (ranks := saved.get("ranks", group.size)) != group.size:
            for schedule in schedules:
                schedule.rescale(ranks, group.size, loop.options["check"])
    group.agree("load_state", {}, "")
    for loader in [one for one in loaders if one.trained][:1] if saved else ():
        handle = loader.prepared._progress.handle
        handle.expect_journal(group.name, _journal(folder, saved), not any(changes), "")
    for change in changes:
        warn(change)


class Schedule:
    """A scheduler that accelerate steps once for each rank, and how it was when it was prepared."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._first = scheduler, copy.deepcopy(scheduler.state_dict())
        self._first_rates = self._rates()

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._scheduler.optimizer.param_groups]

    def rescale(self, saved_ranks: int, ranks: int, checks: bool) -> None:
        """Takes the schedule that this run has built to where the loaded one has come.

        Scripts multiply a schedule's length by the number of ranks. The loaded state may hold such
        lengths too, so this run's own is stepped from its start, and must reach the same rates.
        """
        scheduler, rates = self._scheduler, self._rates()
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            reached = []
        else:
            steps = (scheduler.last_epoch - self._first.get("last_epoch", 0)) // saved_ranks
            scheduler.load_state_dict(copy.deepcopy(self._first))
            for group, rate in zip(
                scheduler.optimizer.param_groups, self._first_rates, strict=True
            ):
                group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
            # torch warns of a scheduler that steps before its optimizer.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                for _ in range(min(steps * ranks, getattr(scheduler, "total_steps", math.inf))):  # type: ignore[arg-type]
                    scheduler.step()
            reached = self._rates()
        if checks and not (reached and all(map(math.isclose, reached, rates))):
            raise ValueError(
                f"load_state: the state was saved on {saved_ranks} ranks, and accelerate steps a "
                f"prepared scheduler once for each. On {ranks} it gives the learning rates "
                f"{reached or 'of other steps'} in place of {rates}. Multiply its lengths by "
                "accelerator.num_processes, or give it to register_for_checkpointing in place of "
                "prepare and step it if accelerator.sync_gradients. check=False accepts the change."
            )
