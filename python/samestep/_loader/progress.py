"""A loader's seed and cursor. C++ holds them and has all the rules: see csrc/order/progress.h."""

import logging
import threading
import weakref
from typing import Any, NamedTuple

from samestep._native import GuardHandle, ProgressHandle, ops
from samestep._warning import warn

log = logging.getLogger("samestep")
#: The loaders that have opened a pass. Any two of their passes may be joined, as by zip().
_opened: "weakref.WeakSet[Progress]" = weakref.WeakSet()
_opened_lock = threading.Lock()


class Reached(NamedTuple):
    """Where the cursor and a stream stood after a step was handed out, and on which thread."""

    #: How many batches or steps the loader had handed out, this one included.
    number: int
    epoch: int
    position: int
    ended: bool
    place: Any
    thread: int


def _report_all() -> None:
    with _opened_lock:
        others = list(_opened)
    for other in others:
        other._report()


class Progress:
    """Wraps the C++ state machine, and spares a pass the two calls that each batch would cost.

    Only a call into C++ can take the cursor from a leg, and every such call goes through `handle`.
    So until someone asks for `handle`, the leg that owned the cursor still does, and only its
    latest advance needs to be reported.
    """

    def __init__(self, order: str, seed: int, explicit_seed: bool) -> None:
        self._handle = ops._progress(order, seed, explicit_seed)
        #: The id of the leg that is known to own the cursor, if any.
        self._owner: int | None = None
        #: The arguments of that leg's latest advance(), until C++ has been told of it.
        self._unreported: tuple[int, int, bool] | None = None
        self._lock = threading.RLock()
        #: How many steps have been handed out, and the latest that has been trained.
        self.handed = 0
        self.trained: Reached | None = None
        #: The open passes over steps(), and the guard that lasts from a backward pass to their end.
        self._training_passes = 0
        self._guard: GuardHandle | None = None

    def _report(self) -> None:
        with self._lock:
            unreported, self._unreported, self._owner = self._unreported, None, None
            if unreported is not None:
                self._handle.advance(*unreported)

    @property
    def handle(self) -> ProgressHandle:
        """The state machine, brought up to date.

        Do not keep it across a batch. It would lack later advances, and a leg would not notice that
        it had been used to move the cursor.
        """
        self._report()
        return self._handle

    def open_pass(self, steps: bool) -> int:
        """Call it as soon as the caller asks for a pass. Returns the number for leave_pass()."""
        with _opened_lock:
            _opened.add(self)
        _report_all()
        self._training_passes += steps
        return self._handle.open_pass()

    def leave_pass(self, number: int, steps: bool, ended: bool) -> None:
        _report_all()
        self._handle.leave_pass(number, ended)
        self._training_passes -= steps
        if self._training_passes == 0 and self._guard is not None:
            guard, self._guard = self._guard, None
            guard.stop()

    def owns(self, leg: int) -> bool:
        """Whether the cursor is still where this leg left it."""
        if self._owner != leg and self.handle.owns(leg):
            self._owner = leg
            return True
        return self._owner == leg

    def advance(self, leg: int, position: int, ended: bool) -> None:
        """Records that the leg has handed out everything before `position`."""
        with self._lock:
            if self._owner == leg or self.owns(leg):
                self._unreported = leg, position, ended

    def begin_step(self, epoch: int, position: int, reached: Reached) -> bool:
        """Tells that a reducer begins a step. Returns whether the journal wants a digest."""
        # The guard must also cover the optimizer, and so lasts until this thread ends the pass.
        if (
            self._guard is None
            and self._training_passes
            and reached.thread == threading.get_ident()
        ):
            self._guard = ops._training_guard()
        return self.handle.begin_step(epoch, position)

    def end_step(self, epoch: int, position: int, reached: Reached) -> None:
        """If the program takes its steps ahead, a state must hold the end of this one."""
        handle = self.handle
        handle.end_step(epoch, position)
        if self.trained is None or reached.number > self.trained.number:
            self.trained = reached
            ahead = reached.number < self.handed or reached.thread != threading.get_ident()
            handle.lag(reached.epoch if ahead else -1, reached.position, reached.ended, False)

    def note_step(self, step: tuple[int, int, int], loss: float, digest: int, logs: bool) -> None:
        """Gives the journal a step, as its epoch, position and slots, and reports any verdict."""
        verified, departed = self.handle.note_step(*step, loss, digest)
        if verified and logs:
            log.info(verified)
        warn(departed)
