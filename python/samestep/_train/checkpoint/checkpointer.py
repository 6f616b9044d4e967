"""The Checkpointer: its thread and its signals. C++ has the rules; see save_schedule.h and
run_folder.h in csrc/train/checkpoint."""

import os
import signal
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from types import TracebackType
from typing import Any

from torch import nn

from samestep._base.checks import flag, integer, optional
from samestep._base.warning import log, tell, warn
from samestep._distributed import signals
from samestep._distributed.group import Group, another_group
from samestep._native import Decision, DraftHandle, OwnNews, SaveScheduleHandle, ops
from samestep._train.checkpoint.checkpoint import (
    after_save,
    draft_of,
    load_saved,
    loaders_among,
    meet,
)
from samestep._train.checkpoint.places import Place, place_of
from samestep._train.checkpoint.unsaved import Unsaved
from samestep._train.reduce.open_step import find_open_step

_WHO = "Checkpointer"
#: How long the ranks' threads wait for each other's writes, which may be far slower than a step.
_WRITING_TIME = timedelta(hours=6)


def _checked(objects: Any) -> dict[str, Any]:
    if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
        raise TypeError(
            f"{_WHO}: objects must be a dict by name; got a {type(objects).__name__}. Pass one "
            'such as {"model": model, "optimizer": optimizer, "loader": loader}.'
        )
    for name, item in objects.items():
        restorable = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
        if not (restorable or isinstance(item, nn.Parameter)):
            raise TypeError(
                f"{_WHO}: a resume could not restore {name}, which is a {type(item).__name__}. "
                "Keep it in an object that has state_dict() and load_state_dict()."
            )
    return dict(objects)


class Checkpointer:
    """Saves a run as it trains, and resumes it when the program starts again, on any ranks.

    Use it in a `with` block on all ranks. Entering loads the folder's newest checkpoint, if there
    is one; a damaged one is passed over, with a warning. Leaving without an exception saves the
    last step. The files are those of `save_checkpoint`, named by their steps.

    Training waits only for a copy into host memory, and a thread then writes. An old checkpoint is
    removed only once a newer one is whole. Rank 0 logs what it has saved or resumed, with a digest
    of the weights.

    Inside the block, SIGTERM or SIGUSR1 on any rank makes all ranks save at the end of that step or
    the next, and raise `SystemExit` with 128 plus the signal's number. That needs the main thread.

    Args:
        path: The run's folder. It is on storage that all ranks share, or a URL such as
            "s3://bucket/run", which goes through fsspec.
        objects: What to save and restore, by name: objects with `state_dict()` and
            `load_state_dict()`, and lone parameters. They may be sharded.
        every: How often to save: a number of steps, or a `datetime.timedelta`.
        keep: How many of the newest checkpoints stay. With None, all do.
        check: Whether to refuse a run that trains with a parameter, a loader, an optimizer or a
            scheduler that the objects would not save.

    Raises:
        OSError: On all ranks, if the folder cannot be read or written.
        ValueError: If an option is out of range, all checkpoints are damaged, or the objects do
            not fit; see `load_checkpoint`.
        TypeError: If an object could not be restored, or an option has another type.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> loader = samestep.prepare(DataLoader(torch.ones(32, 2), batch_size=4), seed=0)
        >>> reducer = samestep.GradientReducer(model)
        >>> objects = {"model": model, "optimizer": optimizer, "loader": loader}
        >>> with samestep.Checkpointer("run", objects, every=3) as run:
        ...     while loader.epoch < 2:
        ...         for step in loader.steps(8):
        ...             loss = reducer.backward(step, lambda batch: model(batch).mean())
        ...             optimizer.step()
        ...             run.step()
        >>> run.steps
        8
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        objects: Mapping[str, Any],
        every: int | timedelta = timedelta(minutes=30),
        keep: int | None = 3,
        check: bool = True,
    ) -> None:
        self._objects, self._keep = _checked(objects), optional(_WHO, "keep", keep)
        self._folder, self._checks = place_of(_WHO, path, fixed=True), flag(_WHO, "check", check)
        timed = isinstance(every, timedelta)
        self._every = 0 if timed else integer(_WHO, "every", every, 1)
        self._seconds = every.total_seconds() if isinstance(every, timedelta) else 0.0
        #: It is None outside the block.
        self._schedule: SaveScheduleHandle | None = None
        self._steps, self._signal = 0, 0

    @property
    def steps(self) -> int:
        """The number of calls of `step()`, with those before the resume."""
        return self._steps

    def __enter__(self) -> "Checkpointer":
        if self._schedule is not None:
            raise RuntimeError(f"{_WHO}: it is in a with block already. Enter it once.")
        self._group = meet(_WHO, self._objects)
        #: The ranks once more, for the threads that write a sharded model's files.
        self._writers: Group | None = None
        #: The steps of the checkpoints that were passed over.
        self._damaged: set[int] = set()
        #: The newest checkpoint that this run has begun, and its steps.
        self._newest: tuple[Place, int] | None = None
        #: The write whose result has not been taken yet. It gives the checkpoint's checksum.
        self._writing: Future[int] | None = None
        self._memory, self._signal = ops._host_memory(), 0
        with ExitStack() as cleanup:
            self._schedule = ops._save_schedule(self._group.name, self._every, self._seconds)
            cleanup.callback(self._release)
            self._note_signals(cleanup)
            self._thread = cleanup.enter_context(ThreadPoolExecutor(1, "samestep-checkpointer"))
            self._resume(self._schedule)
            self._refuse_unsaved = Unsaved(self._objects).check if self._checks else lambda: None
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._cleanup:
            # An exception may have left a step half done, and the other ranks anywhere.
            if kind is None:
                for loader in loaders_among(self._objects).values():
                    loader._progress.handle.give_back_unused_step()
                self._follow(self._entered().end_run(self._news()))
                self._wait()
                # Such a signal has come during the last save.
                self._signal = self._entered().maximum(self._signal)
            elif self._writing is not None and (failure := self._writing.exception()):
                log.warning("samestep: the last checkpoint was not saved: %s", failure)
            self._collect()
            self._close_newest()
        if kind is None and self._signal:
            raise SystemExit(128 + self._signal)

    def step(self) -> None:
        """Counts a step, and saves if that is due. Collective over all ranks.

        Call it last in each step, after the optimizer and any scheduler have stepped.

        Raises:
            SystemExit: After a save that a signal has asked for.
            OSError: On all ranks, if a write has failed.
            ValueError: If `check` finds something that would not be saved.

        Example:
            >>> with samestep.Checkpointer("run", {"model": torch.nn.Linear(2, 1)}, every=1) as run:
            ...     run.step()
        """
        schedule = self._entered()
        self._refuse_unsaved()
        decision = schedule.end_step(self._news())
        self._steps = schedule.steps()
        self._follow(decision)
        # A store cannot append, so the journal is sent whole, after 4, 8, 16 and so on steps.
        since = self._steps - self._newest[1] if self._newest else 0
        if 4 <= since <= 1024 and since.bit_count() == 1:
            self._send_journal()

    def save(self) -> None:
        """Saves now, and returns once the checkpoint is whole. Collective over all ranks.

        Raises:
            OSError: On all ranks, if a write has failed.
            ValueError: As `step()` does.

        Example:
            >>> with samestep.Checkpointer("run", {"model": torch.nn.Linear(2, 1)}) as run:
            ...     run.save()
        """
        self._entered()
        self._refuse_unsaved()
        self._begin_save()
        self._wait()

    def _entered(self) -> SaveScheduleHandle:
        if self._schedule is None:
            raise RuntimeError(f"{_WHO}: it works only inside its with block. Enter it first.")
        if find_open_step() is not None:
            raise RuntimeError(
                f"{_WHO}: a reducer's step is under way. Call this after the optimizer has stepped."
            )
        return self._schedule

    def _release(self) -> None:
        self._schedule = None
        del self._memory
        if self._writers is not None:
            self._writers.destroy()

    def _note_signals(self, cleanup: ExitStack) -> None:
        owner = os.getpid()

        def note(number: int, frame: object) -> None:
            self._signal = number
            # A forked child has this handler too, but nothing that would act on the flag.
            if os.getpid() != owner:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        if threading.current_thread() is threading.main_thread():
            signals.exempt.append(note)
            cleanup.callback(signals.exempt.remove, note)
            for number in signal.SIGTERM, signal.SIGUSR1:
                cleanup.callback(
                    signal.signal, number, signal.signal(number, note) or signal.SIG_DFL
                )

    @contextmanager
    def _showing_progress(self, name: str) -> Iterator[None]:
        line = ops._progress_line(name, self._group.rank == 0)
        try:
            yield
        finally:
            line.end()

    def _resume(self, schedule: SaveScheduleHandle) -> None:
        group, found, reasons = self._group, [], []
        with group.failing_together(_WHO):
            if group.rank == 0:
                self._folder.inside(ops._checkpoint_name(0)).require_writable()
                found = ops._checkpoints_among(self._folder.names())
        group.agree(_WHO, {}, "")
        self._steps, found = 0, group.gather(found)[0]
        for steps in found:
            place = self._folder.inside(name := ops._checkpoint_name(steps))
            with self._showing_progress(name), closing(place):
                try:
                    saved = place.open(group)
                except ValueError as damage:
                    if not ops._is_damage(str(damage)):
                        raise
                    self._damaged.add(steps)
                    reasons.append(str(damage))
                    continue
                added = saved.handle.added_since(list(self._objects))
                objects = {k: item for k, item in self._objects.items() if k not in added}
                load_saved(saved, place, group, objects, strict=True, of_run=True)
            if added:
                warn(ops._added_warning(added))
            schedule.note_resume(steps)
            self._steps = steps
            if group.rank == 0:
                tell(ops._resumed_line(os.fsencode(place.shown), saved.texts.get("run", "{}")))
            break
        if reasons:
            warn(ops._passed_over(reasons, len(reasons) < len(found)))

    def _news(self) -> OwnNews:
        self._collect()
        writing = self._writing
        failed = writing is not None and writing.done() and writing.exception() is not None
        return self._signal, writing is not None, failed

    def _follow(self, decision: Decision) -> None:
        failed, save, number = decision
        if save:
            self._begin_save()
        if failed or number:
            self._wait()
        if number:
            raise SystemExit(128 + number)

    def _collect(self) -> None:
        """Takes the result of a write that has succeeded, and lets its journal begin."""
        if self._writing is not None and self._writing.done() and not self._writing.exception():
            for loader in loaders_among(self._objects).values():
                loader._progress.handle.name_journal(self._writing.result())
            self._writing = None

    def _wait(self) -> None:
        """Waits for the write, and raises on all ranks if it has failed. Collective."""
        schedule, own = self._entered(), [self._writing] if self._writing else []
        with self._showing_progress(ops._checkpoint_name(self._newest[1] if self._newest else 0)):
            # The ranks meet every second, since a write may take longer than the group's timeout.
            while schedule.maximum(len(wait(own, 1).not_done)):
                pass
        self._collect()
        failed, self._writing = self._writing, None
        if schedule.maximum(int(failed is not None)):
            schedule.note_failure()
            with self._group.failing_together(_WHO):
                if failed is not None:
                    failed.result()
            self._group.agree(_WHO, {}, "")

    def _begin_save(self) -> None:
        """Starts a save, after the one before it has ended. Collective."""
        schedule, group, objects = self._entered(), self._group, self._objects
        self._wait()
        self._close_newest()
        models = [k for k, item in objects.items() if isinstance(item, (nn.Module, nn.Parameter))]
        with signals.Block():
            draft = draft_of(group, objects, of_run=True)
            draft.agree_on_pieces(group.name)
            with group.failing_together(_WHO):
                draft.set_apart(self._memory, models)
            group.agree(_WHO, {}, "")
            if draft.is_sharded() and self._writers is None and group.size > 1:
                self._writers = another_group(_WRITING_TIME)
            place = self._folder.inside(ops._checkpoint_name(steps := schedule.begin_save()))
            self._newest = place, steps
            self._damaged.discard(steps)
            # The journal's place is settled here, since the thread and this one both use it.
            local = place.local
            if group.rank == 0 or self._writers is not None:
                self._writing = self._thread.submit(self._write, draft, place, steps)
            after_save(local, None, group, objects)

    def _write(self, draft: DraftHandle, place: Place, steps: int) -> int:
        """Runs on the thread."""
        written = place.write(draft, self._writers or Group())
        if self._group.rank == 0:
            tell(ops._saved_line(os.fsencode(place.shown), written))
            # What cannot be removed only takes space, and is tried again after the next save.
            with suppress(OSError):
                names = self._folder.names()
                for name in ops._outdated(names, steps, self._keep, list(self._damaged)):
                    self._folder.inside(name).remove()
        return written[0]

    def _close_newest(self) -> None:
        self._send_journal()
        if self._newest is not None:
            self._thread.submit(self._newest[0].close)
            self._newest = None

    def _send_journal(self) -> None:
        if self._newest is not None and self._group.rank == 0:
            self._thread.submit(self._newest[0].send_journal)
