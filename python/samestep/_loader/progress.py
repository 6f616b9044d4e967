"""A loader's seed and cursor. C++ holds them and has all the rules: see csrc/order/progress.h."""

import logging

from samestep._native import ProgressHandle, ops
from samestep._warning import warn

log = logging.getLogger("samestep")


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

    @property
    def handle(self) -> ProgressHandle:
        """The state machine, brought up to date.

        Do not keep it across a batch. It would lack later advances, and a leg would not notice that
        it had been used to move the cursor.
        """
        unreported, self._unreported, self._owner = self._unreported, None, None
        if unreported is not None:
            self._handle.advance(*unreported)
        return self._handle

    def owns(self, leg: int) -> bool:
        """Whether the cursor is still where this leg left it."""
        if self._owner != leg and self.handle.owns(leg):
            self._owner = leg
        return self._owner == leg

    def advance(self, leg: int, position: int, ended: bool) -> None:
        """Records that the leg has handed out everything before `position`."""
        if self._owner == leg or self.owns(leg):
            self._unreported = leg, position, ended

    def note_step(self, step: tuple[int, int, int], loss: float, digest: int, logs: bool) -> None:
        """Gives the journal a step, as its epoch, position and slots, and reports any verdict."""
        verified, departed = self.handle.note_step(*step, loss, digest)
        if verified and logs:
            log.info(verified)
        warn(departed)
