"""Follows which of Lightning's callbacks have had the hook that is being called.

Lightning calls a hook of each callback in turn, and of the module. A checkpoint is saved by one of
them, or after one has raised. So some have had the hook and others have not, such as a module that
updates an average of its weights. A resumed run calls the hook for just those.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from samestep._base.patch import replaced
from samestep._base.warning import warn

MODULE = "the module"
#: The hooks that a resume may have to complete, and one more in which a run may be stopped early.
_HOOKS = ["on_train_epoch_start", "on_train_batch_end", "on_train_epoch_end"]
_HOOKS += ["on_validation_epoch_end", "on_validation_end"]
_NO_OUTPUTS = (
    "samestep: this run resumed after its epoch's last step, and on_train_epoch_end of {} raised "
    "{!r}. It probably lacks what it had collected from the epoch's steps, so the run goes on "
    "without the rest of that call. Save such values in on_save_checkpoint to keep them."
)


def _owners(trainer: Any) -> dict[str, Any]:
    """Returns the module and the callbacks, by names that are the same in a resumed run."""
    owners = {MODULE: trainer.lightning_module}
    for callback in trainer.callbacks:
        name = callback.state_key
        while name in owners:
            name += "'"
        owners[name] = callback
    return owners


class HookCalls:
    """`on_call` hears of each call of a hook, with its name and its last arguments."""

    def __init__(
        self, trainer: Any, lightning: Any, on_call: Callable[[str, tuple[Any, ...]], None]
    ) -> None:
        self._trainer, self._lightning, self._on_call = trainer, lightning, on_call
        self._owners = _owners(trainer)
        #: The hook that was called last, the owners that have had it, and the one that is in it.
        self._hook, self._done = "", set[str]()
        self._inside: str | None = None
        #: The owners that had the hook before the checkpoint that is being resumed.
        self._skipped: set[tuple[str, str]] = set()
        #: Each owner with each hook that it has of its own.
        self._wrapped: set[tuple[str, str]] = set()
        #: The owner that has stopped the run because of how training went, if any.
        self.stopper = ""
        #: Whether this call of fit() has begun a step, or else is completing a saved epoch.
        self.has_stepped = True

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, owner in self._owners.items():
                base = getattr(self._lightning, "LightningModule" if name == MODULE else "Callback")
                for hook in _HOOKS:
                    own = getattr(owner, hook)
                    if getattr(own, "__func__", None) is not inspect.getattr_static(base, hook):
                        self._wrapped.add((name, hook))
                        stack.enter_context(replaced(owner, **{hook: self._wrap(name, hook, own)}))
            yield

    def _wrap(self, name: str, hook: str, own: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> None:
            trainer = self._trainer
            if trainer.sanity_checking:
                own(*args, **kwargs)
                return
            if hook != self._hook:
                self._hook, self._done = hook, {n for n, h in self._skipped if h == hook}
            self._on_call(hook, args[-3:])
            if (name, hook) in self._skipped:
                self._skipped.remove((name, hook))
                return
            self._inside, stopped = name, trainer.should_stop
            try:
                own(*args, **kwargs)
            except Exception as error:
                # Otherwise the checkpoint could never be resumed, whereas Lightning skips the hook.
                saves = isinstance(self._owners[name], self._lightning.callbacks.Checkpoint)
                if self.has_stepped or hook != "on_train_epoch_end" or saves:
                    raise
                warn(_NO_OUTPUTS.format(name, error))
            finally:
                self._inside = None
            if trainer.should_stop and not stopped and not self._stops_early(name, hook):
                # That may be a time limit or a pre-emption, which must not stop a resumed run. So
                # the hook counts as not called, and the resumed run asks it again.
                return
            self._done.add(name)
            if trainer.should_stop and not stopped:
                self.stopper = name

        return call

    def _stops_early(self, name: str, hook: str) -> bool:
        early_stopping = isinstance(self._owners[name], self._lightning.callbacks.EarlyStopping)
        return early_stopping or "validation" in hook

    def any_has(self, hook: str) -> bool:
        """Whether the module, or a callback other than a progress bar, has this hook."""
        owners = (self._owners[name] for name, own in self._wrapped if own == hook)
        return not all(isinstance(o, self._lightning.callbacks.ProgressBar) for o in owners)

    def forget(self) -> None:
        """Tells that the loop has gone on, so that the next call starts a new round of a hook."""
        self._hook, self._done = "", set()

    def pending(self, hook: str) -> bool:
        """Whether the module, or a callback of the program's own, has yet to get this hook."""
        owners = (n for n, h in self._wrapped if h == hook and n not in self._finished(hook))
        package = self._lightning.__name__
        return any(not type(self._owners[n]).__module__.startswith(package) for n in owners)

    def _finished(self, hook: str) -> set[str]:
        """An owner that saves a checkpoint in its hook must not get that hook again."""
        skipped = {name for name, own in self._skipped if own == hook}
        return skipped | ({*self._done, self._inside or ""} - {""} if hook == self._hook else set())

    def state(self, hook: str) -> dict[str, Any]:
        trainer, saves = self._trainer, {}
        # ModelCheckpoint saves once for a step, but does not keep that in its own state.
        for name, owner in self._owners.items():
            if hasattr(owner, "_last_global_step_saved"):
                own = name == self._inside
                saves[name] = trainer.global_step if own else owner._last_global_step_saved
        stopper = self.stopper if trainer.should_stop else ""
        return {"done": sorted(self._finished(hook)), "saves": saves, "stopper": stopper}

    def load(self, hook: str, state: dict[str, Any]) -> None:
        """Makes the next round of `hook` pass over the owners that have had it."""
        # A progress bar has no state, and fails if it hears of an end but never of its start.
        bar = self._lightning.callbacks.ProgressBar
        bars = [n for n, o in self._owners.items() if isinstance(o, bar) and "validation" in hook]
        self._skipped = {(name, hook) for name in (*state["done"], *bars)} & self._wrapped
        self.has_stepped = False
        for name in state["saves"].keys() & self._owners.keys():
            self._owners[name]._last_global_step_saved = state["saves"][name]
        # A program that has dropped that callback means to go on.
        self.stopper = state["stopper"] if state["stopper"] in self._owners else ""

    def end_load(self) -> None:
        self._skipped.clear()
