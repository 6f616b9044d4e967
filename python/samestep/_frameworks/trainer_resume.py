"""Where a transformers Trainer goes on after a checkpoint. The loader's cursor decides."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from samestep._checkpoint.checkpoint import load_checkpoint
from samestep._loader.loader import PreparedLoader
from samestep._warning import warn

#: The file that is added to each of the Trainer's checkpoint folders.
LOADER_FILE = "loader.samestep"


def _global_step(folder: Path) -> int:
    return int(json.loads((folder / "trainer_state.json").read_bytes())["global_step"])


def last_whole_checkpoint(output_dir: str) -> str | None:
    """Returns the latest folder whose last file was written. A kill may have left a later one."""
    named = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in Path(output_dir).glob("*"))
    for found in sorted(filter(None, named), key=lambda found: -int(found[1])):
        with suppress(OSError, ValueError):
            _global_step(folder := Path(output_dir, found[0]))
            return str(folder)
    return None


class Start(NamedTuple):
    """The optimizer steps that are done, the epoch, and how many of its steps to pass over."""

    global_step: int = 0
    epoch: int = 0
    skipped: int = 0

    def limits(self, args: Any, per_epoch: int) -> tuple[int, int]:
        """Returns the epochs and the optimizer steps after which the run ends.

        The Trainer multiplies epochs by steps, which is wrong once the global batch has changed.
        """
        passed = self.epoch * per_epoch + self.skipped
        if args.max_steps > 0:
            return math.ceil(
                (passed + args.max_steps - self.global_step) / per_epoch
            ), args.max_steps
        left = math.ceil(args.num_train_epochs * per_epoch) - passed
        return math.ceil(args.num_train_epochs), self.global_step + max(0, left)


def resume(folder: Path, loader: PreparedLoader, per_epoch: int | None) -> Start:
    """Loads the loader's state, and returns where that is. Collective."""
    done, layout = _global_step(folder), loader._steps_layout
    assert layout is not None
    if (folder / LOADER_FILE).exists():
        load_checkpoint(folder / LOADER_FILE, loader=loader)
    else:
        warn(
            f"samestep: {folder} has no {LOADER_FILE}, so it was saved without samestep or with "
            "save_only_model. The place in the data is worked out from its step, which repeats or "
            "skips samples if that run had another order or global batch. Resume from a whole "
            "checkpoint."
        )
        epoch, steps = divmod(done, per_epoch) if per_epoch else (0, done)
        loader.set_epoch(epoch)
        if not loader._rules.lanes:
            loader.load_state_dict({**loader.state_dict(), "position": steps * layout.step_size})
    left = layout.count_steps(loader._size(), loader.position)[0] if per_epoch else 0
    return Start(done, loader.epoch, (per_epoch or 0) - left)
