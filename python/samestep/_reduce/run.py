"""Takes one step through the calls that csrc/reduce/reduction.h describes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from samestep._checks import integer, signed
from samestep._loader.step import Step
from samestep._nested import digest_text
from samestep._reduce.bindings import Bindings
from samestep._reduce.model import Model
from samestep._reduce.results import encoding_of, score_of
from samestep._rng import key_numpy_and_random, numpy_and_random_kept
from samestep._sharded.rounds import Rounds
from samestep._warning import warn


def _backward_from(loss: torch.Tensor) -> None:
    # The caller's autocast is meant for the forward computation only.
    with torch.autocast(loss.device.type, enabled=False):
        loss.backward()


def _forget_optimized_graph(module: nn.Module) -> None:
    """TorchScript goes on using a graph that it optimized earlier, even with its optimizer off."""
    if isinstance(module, torch.jit.ScriptModule) and module._c._has_method("forward"):
        module._c._get_method("forward")._debug_flush_compilation_cache()


def _compare_with_companions(model: Model, step: Step, draw: int) -> None:
    """Checks that the ranks of a tensor-parallel group have the same batches and keys."""
    for group in model.companions:
        fields = {
            "the seed": step._seed,
            "the position": (step.epoch, step.position),
            "the micro-batches": [(part.slot, part.samples) for part in step._parts],
            "draw": draw,
            # A digest waits for the device, so only the first step's batches are compared.
            "the batches": "" if model.handle.trained() else digest_text(step.batches),
        }
        remedy = "Give the ranks of a tensor-parallel group the same data and the same seed."
        group.agree("backward", fields, remedy)


class Run:
    """One step of a reducer. A method that raises has given the step up, on all ranks."""

    def __init__(self, model: Model, step: Step, draw: int, joint: bool) -> None:
        if not isinstance(step, Step):
            raise TypeError(
                f"backward: step must be a Step; got a {type(step).__name__}. "
                "Iterate over loader.steps(global_batch_size)."
            )
        if model.sharded and not step._layout.interleaved:
            raise ValueError(
                "backward: a sharded model needs steps that are dealt in rounds. Iterate over "
                "loader.steps(global_batch_size, interleaved=True)."
            )
        draw = integer("backward", "draw", draw)
        self._handle, self._step = model.handle, step
        self._handle.require_idle()
        #: How many micro-batches have been entered, and whether the last has not been left yet.
        self._entered, self._inside = 0, False
        self._ended, self._cleanup = False, ExitStack()
        self._bindings = Bindings({}, model.warn)
        #: None unless the step is interleaved.
        self._rounds: Rounds | None = None
        with self.guarded():
            if step._receipt is not None:
                step._receipt.note_generators(step.epoch, step.position)
            models, (own, *others), modules = model.with_the_others()
            for module in modules.values():
                _forget_optimized_graph(module)
            layout = step._layout
            # The ops take signed seeds, and a step that release 0.1.0 pickled has an unsigned one.
            numbers = (
                signed(step._seed),
                step.epoch,
                step.position,
                layout.slots,
                layout.ranks,
                layout.rank,
            )
            parts = [
                (part.slot, part.position, part.samples, part.has_gaps) for part in step._parts
            ]
            units, host = [], ""
            if layout.interleaved:
                self._rounds = Rounds(self._handle, own, others, model.overlap, model.warn)
                units, host = self._rounds.fields(), model.host.name
            self._handle.begin(model.group.name, *numbers, parts, models, draw, joint, units, host)
            if self._rounds is not None:
                self._rounds.begin(self._cleanup)
                _compare_with_companions(model, step, draw)
            if len(step.batches) != len(step._parts):
                raise ValueError(
                    f"backward: the step has {len(step._parts)} micro-batches on this rank, and "
                    f"step.batches {len(step.batches)}. To leave one out, give it the weight 0."
                )
            self._bindings = Bindings(modules, model.warn)
            self._cleanup.enter_context(numpy_and_random_kept())

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Gives the step up if the block raises."""
        if self._ended:
            raise RuntimeError(
                "backward: the step has ended, perhaps by an error that was caught in the loop. "
                "Catch errors outside the with block, and call accumulate() again."
            )
        try:
            yield
        except BaseException as error:
            self.give_up(error)
            raise

    def give_up(self, error: BaseException) -> None:
        if self._ended:
            return
        # With a reason, abandon() is collective and makes the other ranks raise too. Ctrl-C and
        # SystemExit give none, so that this process can end without waiting for the others.
        heard = self._rounds is None or not self._rounds.stranded
        reason = ascii(error) if isinstance(error, Exception) and heard else None
        try:
            self._bindings.undo(self._handle.changed)
        finally:
            self._end(succeeded=False)
            self._handle.abandon(reason)

    def _end(self, succeeded: bool) -> None:
        self._ended = True
        self._cleanup.close()
        if self._step._receipt is not None:
            self._step._receipt.end(self._step.epoch, self._step.position, succeeded)

    def _came_inside(self) -> None:
        self._inside = True
        # C++ has keyed torch's generators, but cannot reach Python's.
        key_numpy_and_random(self._handle.key())

    def _leave(self) -> None:
        if self._inside:
            self._inside = False
            if self._rounds is not None:
                self._rounds.leave()
            self._handle.leave(*self._bindings.undo(self._handle.changed))

    def _collect(self) -> None:
        if self._rounds is not None:
            self._rounds.collect()
        self._handle.collect()

    def batches(self) -> Iterator[Any]:
        """Yields the micro-batches that are left. Each ends when the next is asked for."""
        while True:
            with self.guarded():
                self._leave()
                if self._rounds is not None:
                    self._rounds.catch_up()
                if self._entered == len(self._step._parts):
                    return
                self._handle.enter()
                self._came_inside()
                batch = self._step.batches[self._entered]
                self._entered += 1
            yield batch

    def backward(self, result: Any) -> None:
        """Takes what the loss function has returned, and does the backward pass."""
        with self.guarded():
            score = score_of(result)
            if self._handle.submit(*score):
                _backward_from(score.tensors["loss"])
            self._collect()

    def jointly(self, encode: Callable[[Any], Any], loss: Callable[..., Any]) -> None:
        """Does all of a joint step but finish()."""
        # Gradients stay on for the first encoding too, since torch picks other kernels without
        # them.
        for batch in self.batches():
            self._handle.hold(encoding_of(encode(batch)))
        joined = self._handle.join()
        self._came_inside()
        self.backward(loss(*joined))
        self._entered = 0
        for batch in self.batches():
            if (second := self._handle.resubmit(encoding_of(encode(batch)))) is not None:
                _backward_from(second)
            self._collect()

    def finish(self) -> Any:
        """Sets the gradients, and returns the mean loss or a dict of means. Collective."""
        with self.guarded():
            self._leave()
            if self._rounds is not None and self._entered == len(self._step._parts):
                self._rounds.catch_up()
            means, named, tensors, notes, shards, warnings = self._handle.finish()
        self._end(succeeded=True)
        self._bindings.redo(tensors, notes)
        if self._rounds is not None:
            self._rounds.assign(shards)
        self._bindings.warn_of_new_parameters()
        for warning in warnings:
            warn(warning)
        return means if named else means["loss"]
