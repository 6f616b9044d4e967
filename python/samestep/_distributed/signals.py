"""Makes a program's handlers for SIGTERM and its like wait until a checkpoint would be right.

Schedulers announce a pre-emption with these signals, and a program's handler then saves. Python
calls it between any two lines, such as after the loader has handed out a step and before the
optimizer has trained it. So for such stretches the handler is replaced by a stand-in, which only
notes the signal. A signal for which the program has set no handler is left alone, so Ctrl-C
normally still interrupts at once.

Two things make the handlers wait. A Block does so for a stretch of samestep's own code. A Gate does
so for the body of the caller's training loop, and lets them run between two steps.
"""

import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import torch.distributed as dist

_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT
#: How many seconds a rank that has a signal waits for the others to get theirs.
_PATIENCE = 2.0

#: What makes the handlers wait: the blocks that are under way, and the gates that are closed.
_blocks: set["Block"] = set()
_closed: set["Gate"] = set()
#: The closed gates whose step no reducer has worked on yet.
_untrained: set["Gate"] = set()
#: The signals that wait, each with the program's handler.
_waiting: dict[int, Callable[..., Any]] = {}
#: The signals that have a stand-in.
_replaced: set[int] = set()
#: The handlers that do not wait: Python's for Ctrl-C, and those that only set a framework's flag.
exempt: list[Callable[..., Any]] = [signal.default_int_handler]


class _StandIn:
    """Takes the place of one of the program's handlers, and notes the signal for later."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A stand-in may be installed while nothing waits: the program may have saved it from
        # signal.signal() as the previous handler, and put it back later. It then passes the call
        # on.
        if _blocks or _closed:
            _waiting[number] = self.handler
        else:
            self.handler(number, frame)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _replace_handlers() -> None:
    for number in _SIGNALS:
        handler = signal.getsignal(number)
        if callable(handler) and not isinstance(handler, _StandIn) and handler not in exempt:
            signal.signal(number, _StandIn(handler))
            _replaced.add(number)


def _restore_handlers() -> None:
    while _replaced and not (_blocks or _closed):
        number = _replaced.pop()
        if isinstance(handler := signal.getsignal(number), _StandIn):
            signal.signal(number, handler.handler)


def _call_handlers() -> None:
    while _waiting:
        number = next(iter(_waiting))
        _waiting.pop(number)(number, sys._getframe())


def _forget_all() -> None:
    """A forked child is in no step of its own."""
    for collection in _blocks, _closed, _untrained, _waiting:
        collection.clear()


os.register_at_fork(after_in_child=_forget_all)


class Block:
    """A context manager in which the handlers wait, whatever the gates do."""

    def __enter__(self) -> None:
        if _on_main_thread():
            _blocks.add(self)
            _replace_handlers()

    def __exit__(self, *error: object) -> None:
        if self in _blocks:
            _blocks.remove(self)
            _restore_handlers()
            if not (_blocks or _closed):
                _call_handlers()


def note_backward() -> None:
    """Tells that a reducer has worked on the steps that have been handed out."""
    _untrained.clear()


class Gate:
    """Makes the handlers wait during each step of one loop.

    The loop calls close() before each step, end_step() after it, and open() when it has ended.

    `group` has the ranks that take those steps together, or is None. `name` is the same on all of
    them, and no other gate has it. A gate closes only once the program has made a reducer, unless
    it is `needed`, as a framework's is from the start.
    """

    #: Whether the program has made a reducer. Without one, samestep cannot tell when a step has
    #: been trained. It then counts as done once it is handed out, and handlers need not wait.
    needed = False

    def __init__(self, group: Any, name: str, needed: bool = False) -> None:
        self._needed = needed
        self._group, self._name = group if group is not None and group.size() > 1 else None, name
        #: How many steps have ended, and whether the ranks have already put off the present signal.
        self._steps, self._has_waited = 0, False

    def close(self) -> None:
        """Call it before a step is handed out."""
        if (Gate.needed or self._needed) and _on_main_thread():
            _closed.add(self)
            _untrained.add(self)
            _replace_handlers()

    def end_step(self, last: bool = False) -> None:
        """Calls the handlers that wait. Call it when the loop asks for its next step.

        On several ranks they may be put off by a step; see _ranks_meet(). After a pass's `last`
        step there is no other, so they run at once. They must also run before that pass is closed,
        or a run that resumes from their checkpoint would skip the code after the loop.
        """
        self._steps += 1
        if self not in _closed or not _on_main_thread():
            return
        _untrained.discard(self)
        # On several ranks the gate stays closed, since handlers may only run where the ranks meet.
        if self._group is None:
            _closed.remove(self)
            _restore_handlers()
        # With zip() over two loaders, the other one may have handed out its next step already. A
        # checkpoint would skip that step, so the handlers wait while any step is untrained.
        if _waiting and not (_blocks or _untrained) and (last or self._ranks_meet()):
            self._has_waited = False
            _call_handlers()

    def run_waiting_handlers(self) -> None:
        """Runs the handlers that wait, and closes the gate again. Frameworks call it in a loop."""
        try:
            self.end_step()
        finally:
            self.close()

    def open(self) -> None:
        """Calls the handlers that wait. Call it when the loop has ended."""
        if self in _closed:
            _closed.remove(self)
            _untrained.discard(self)
            if _on_main_thread():
                _restore_handlers()
                if not (_blocks or _untrained):
                    _call_handlers()

    def open_in_finalizer(self) -> object:
        """Does open() for a generator that is being dropped, as by `break` in the caller's loop.

        Python ignores an error that is raised there, so a handler's `sys.exit()` would be lost. If
        a handler raises, this returns an object that has the error raised again once the object is
        freed. Keep it in a variable of the generator, so that it is freed with the generator.
        """
        number = next(iter(_waiting), None)
        try:
            self.open()
        except BaseException as error:
            if number is None:
                raise
            # Both of these lead to the generator's frame, which must not outlive the finalizer.
            error.__traceback__ = error.__context__ = None
            return _raising_when_dropped(number, error)
        return None

    def _ranks_meet(self) -> bool:
        """Returns whether to call the handlers now. A handler that saves must run on all ranks.

        A signal reaches the ranks at slightly different moments, so some may be in the next step
        already. Each rank that has the signal waits here for the others, for up to _PATIENCE
        seconds. If they do not all come, the waiting ranks take the next step too, and try again
        after it. That second time they call the handlers even if a rank is still missing.

        The ranks meet in the group's store, not in a collective, so a step without a signal costs
        nothing.
        """
        if self._group is None:
            return True
        store, key = self._group.get_group_store(), f"samestep/signal/{self._name}/{self._steps}"
        # The store ends with rank 0, which may be gone.
        with suppress(dist.DistError):
            all_here = store.add(f"{key}/ranks", 1) == self._group.size()
            deadline = time.monotonic() + _PATIENCE
            while not (all_here or store.check([key])) and time.monotonic() < deadline:
                time.sleep(0.005)
            proposal = "now" if all_here or self._has_waited else "later"
            self._has_waited = True
            # The first rank to propose decides for all.
            return bool(store.compare_set(key, "", proposal) == b"now")
        return True


def _raising_when_dropped(number: int, error: BaseException) -> object:
    """Returns an object that, when it is freed, makes the main thread raise `error`.

    It does so by simulating the signal `number`, whose handler it replaces for that one call.
    """
    handler = signal.getsignal(number)
    interrupt = partial(_thread.interrupt_main, signal.Signals(number))

    def raise_error(*unused: object) -> None:
        # A generator around ours, such as a progress bar's, may still be in its own finalizer.
        # The error would be ignored there too, so try again in a moment.
        if isinstance(sys.exc_info()[1], GeneratorExit):
            threading.Timer(0.001, interrupt).start()
            return
        signal.signal(number, handler)
        raise error

    signal.signal(number, raise_error)
    # This __del__ has no Python code, so the signal is handled only after the finalizer has ended.
    return type("Interrupter", (), {"__del__": staticmethod(interrupt)})()
