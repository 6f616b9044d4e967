"""Notices a loader that borrows the global generators on one thread while another thread trains."""

import os
import sys
import threading
import time
from types import FrameType

import torch

from samestep._rng import borrowers

#: A thread with a frame in one of these is training.
_TRAINING = (
    *(
        os.path.join(os.path.dirname(torch.__file__), part, "")
        for part in ("nn", "autograd", "optim")
    ),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), "_reduce"),
)
#: A thread that only waits for another uses far less processor time than this, in seconds.
_BUSY = 0.002

SHARED = (
    "samestep: this loader is iterated on one thread while another is at work. It seeds the global "
    "generators, which all threads share, so both the samples and the other thread's draws depend "
    "on timing. Iterate on the training thread, and fetch ahead with num_workers."
)
AHEAD = (
    "samestep: this loader's state was taken while another thread is iterating it. The state "
    "counts every batch that has been taken, so a resume skips those not yet trained on. "
    "Iterate on the training thread, and fetch ahead with num_workers."
)


def _is_training(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.startswith(_TRAINING):
        frame = frame.f_back
    return frame is not None


class Threads:
    """Watches the threads around a loader. Nobody can see who draws, so it goes by signs."""

    def __init__(self) -> None:
        self._preparer = threading.current_thread()
        #: The preparer's processor time when another thread took the first batch of a pass.
        self._preparers_time: float | None = None
        #: The thread of the pass that is open, if any.
        self.iterating: threading.Thread | None = None

    def begin_pass(self) -> None:
        self.iterating, self._preparers_time = threading.current_thread(), None

    def generators_are_shared(self) -> bool:
        """Called after each batch that used the global generators in this process."""
        own = threading.current_thread()
        if borrowers and any(thread != own.ident for thread in borrowers):
            return True
        if own is threading.main_thread():
            return False
        if any(
            _is_training(frame)
            for ident, frame in sys._current_frames().items()
            if ident != own.ident
        ):
            return True
        # A thread that hands its loader to another and keeps working is taken to be training.
        if own is self._preparer or self._preparer.ident is None or not self._preparer.is_alive():
            return False
        now = time.clock_gettime(time.pthread_getcpuclockid(self._preparer.ident))
        self._preparers_time = self._preparers_time or now
        return now - self._preparers_time > _BUSY

    def runs_ahead(self) -> bool:
        """Tells whether a pass is open on another thread than the calling one."""
        other = self.iterating
        return other is not None and other is not threading.current_thread() and other.is_alive()
