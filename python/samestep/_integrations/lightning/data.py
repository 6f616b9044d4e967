"""What Lightning's loops take for loaders. A training loader's "batch" is one whole step."""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from samestep._base.warning import warn
from samestep._data.loader.loader import PreparedLoader
from samestep._data.loader.step import Step
from samestep._integrations.evaluation import EvaluationBatch, EvaluationLoader
from samestep._native import ops


class LazyBatch:
    """Stands for a batch until the strategy asks for it. Lightning does not look inside."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self.fetch = cache(fetch)


def _begun(steps: Iterator[Step]) -> Step:
    """Returns the next step. Until a reducer has trained it, the loader's state holds its start."""
    step = next(steps)
    step._begin()
    return step


class StepLoader:
    """Gives a LazyBatch for each step. `loader` is the prepared loader, for callbacks.

    Lightning takes a batch ahead from a loader without a length, and does so before it sets the
    epoch. With lazy batches the cursor still counts only the steps that have begun.
    """

    def __init__(
        self,
        loader: PreparedLoader,
        global_batch: int,
        limit: Callable[[], float],
        interleaved: bool,
    ) -> None:
        self.loader, self.dataset = loader, loader.dataset
        self._steps = loader.steps(global_batch, interleaved=interleaved)
        self._global_batch, self._limit = global_batch, limit
        self._step_size = loader._steps_layout.step_size if loader._steps_layout else 1
        #: Lightning's number for an epoch, less the loader's.
        self._ahead = 0
        self._just_loaded = False

    @property
    def sampler(self) -> "StepLoader":
        """Lightning calls set_epoch() on this."""
        return self

    def set_epoch(self, epoch: int) -> None:
        loader = self.loader
        # A run that max_steps has stopped counts its last epoch as done. From a checkpoint without
        # a stage of the loop, Lightning resumes it under the next number, with the steps that are
        # left.
        unfinished = 0 < loader.position // self._step_size < self._limit()
        if self._just_loaded and unfinished:
            self._ahead = epoch - loader.epoch
        self._just_loaded = False
        loader.set_epoch(epoch - self._ahead)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[LazyBatch]:
        steps = iter(self._steps)
        while True:
            yield (lazy := LazyBatch(partial(_begun, steps)))
            try:
                if lazy.fetch().epoch != self.loader.epoch:
                    return
            except StopIteration:
                return

    def _settings(self) -> dict[str, Any]:
        return {
            "batch_size": self.loader.batch_size,
            "global batch": self._global_batch,
            "drop_last": self.loader._rules.drop_last,
        }

    def _loader_state(self) -> dict[str, Any]:
        # Lightning's own counts tell whether the epoch has ended.
        return {k: v for k, v in self.loader.gather_state_dict().items() if k != "open"}

    def state_dict(self) -> dict[str, Any]:
        """Collective with lanes."""
        state = self._loader_state()
        settings = {**json.loads(ops._platform()), **self._settings()}
        return {"samestep": state, "ahead": self._ahead, "settings": settings}

    def state_before_step(self) -> dict[str, Any]:
        """Returns the loader's state from before the step that was trained last."""
        self.loader._progress.handle.take_back_step(True)
        try:
            return self._loader_state()
        finally:
            self.loader._progress.handle.take_back_step(False)

    def step_from(self, state: dict[str, Any]) -> Step:
        """Fetches the step that follows a state, and leaves the cursor where it is."""
        present = self._loader_state()
        self.loader._plan_load(state)()
        step = next(iter(self._steps))
        self.loader._plan_load(present)()
        return step

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Lightning calls this for a checkpoint that has no stage of the loop."""
        self.load_exactly(state, between_epochs=False)
        self._just_loaded = True

    def load_exactly(self, state: dict[str, Any], between_epochs: bool) -> bool:
        """Loads a state, and returns whether that gave no warning."""
        # A prepared loader that was given to Lightning directly has saved its bare state.
        own = {k: v for k, v in state.get("samestep", state).items() if k != "open"}
        changes = [self.loader._plan_load(own)()]
        self._ahead = state.get("ahead", 0)
        saved = state.get("settings", {"global batch": "unknown"})
        mid_epoch = self.loader.position > 0 and not between_epochs
        if mid_epoch and saved["global batch"] != self._global_batch:
            raise ValueError(
                f"LightningStrategy: the checkpoint was saved in mid-epoch with the global batch "
                f"{saved['global batch']}; got {self._global_batch}. Lightning counts steps, so "
                "it would skip samples. Keep the global batch, or resume from an epoch's end."
            )
        changes += ops._changed_platform(json.dumps(saved))
        for name, value in self._settings().items():
            if saved.get(name, value) != value:
                changes.append(ops._changed_setting(name, str(saved[name]), str(value)))
        for change in changes:
            warn(change)
        return not any(changes)


class RoundLoader:
    """Gives a LazyBatch for each round of an evaluation, which holds this rank's batch."""

    def __init__(self, loader: PreparedLoader, limit: float) -> None:
        self.loader, self.dataset = loader, loader.dataset
        self._rounds = EvaluationLoader(loader, limit)

    def __len__(self) -> int:
        return len(self._rounds)

    def __iter__(self) -> Iterator[LazyBatch]:
        return (LazyBatch(partial(EvaluationBatch._make, own)) for own in self._rounds.rounds())
