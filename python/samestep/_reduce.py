"""GradientReducer, which calls the caller's loss function. The sums are made in C++."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from samestep._checks import signed
from samestep._group import join
from samestep._loader.step import Step
from samestep._native import ops
from samestep._rng import Purpose, key_numpy_and_random, make_key, numpy_and_random_kept

#: A module's dict of buffers, a name in it, and the tensor under that name when the step began.
_Binding = tuple[dict[str, Any], str, torch.Tensor]


def _check_model(model: nn.Module) -> None:
    """Refuses a model that communicates by itself, or whose parameters do not exist yet."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"GradientReducer: the model must be a Module; got {model!r:.80}. Pass one."
        )
    for module in model.modules():
        kinds = {kind.__name__ for kind in type(module).__mro__}
        if isinstance(module, nn.SyncBatchNorm):
            raise ValueError(
                "GradientReducer: SyncBatchNorm mixes ranks, so its result depends on their "
                "number. Use BatchNorm, GroupNorm or LayerNorm."
            )
        if kinds & {"DistributedDataParallel", "FSDPModule", "FullyShardedDataParallel"}:
            raise ValueError(
                f"GradientReducer: it replaces DDP and FSDP; got a {type(module).__name__}. Pass "
                "the plain model, and do not give it to prepare()."
            )
    if any(nn.parameter.is_lazy(p) for p in model.parameters()):
        raise ValueError("GradientReducer: the model has lazy parameters. Run it once first.")


def _split(result: Any, samples: int) -> tuple[torch.Tensor, float]:
    """Returns the loss and the weight in a loss function's result. `samples` is the default."""
    weighted = isinstance(result, (tuple, list)) and len(result) == 2
    loss, weight = result if weighted else (result, samples)
    try:
        weight = float(weight.detach() if isinstance(weight, torch.Tensor) else weight)
    except (TypeError, ValueError, RuntimeError):
        loss = None
    if not isinstance(loss, torch.Tensor):
        raise TypeError(
            "backward: the function must return a loss tensor, or that and a number as its "
            f"weight; got {result!r:.80}. Return loss, or (loss, weight)."
        )
    return loss, weight


def _rebind(bindings: list[_Binding]) -> None:
    """Copies each buffer that a module has replaced into the original tensor, and puts that back.

    C++ saves and resets the tensors that were the buffers when the step began. It would miss an
    assignment such as `self.count = self.count + 1`, which binds the name to a new tensor.
    """
    for buffers, name, original in bindings:
        now = buffers.get(name)
        if now is not original and now is not None and now.shape == original.shape:
            with torch.no_grad():
                buffers[name] = original.copy_(now)


class GradientReducer:
    """Replaces DDP, with gradients whose bits do not depend on the number of ranks.

    Each micro-batch is computed under generators seeded from its own key, starting from the step's
    initial buffers, and the gradients are added along one fixed tree. The step keeps the buffers of
    micro-batch 0. The result still depends on the torch build, the hardware, the thread count,
    `batch_size` and the global batch size.

    Making one is collective, and gives all ranks rank 0's parameters and buffers.

    Args:
        model: The plain model, on its device. Do not pass it to `prepare`, which would wrap it in
            DDP.
        group: The process group that the loader was prepared with; all ranks by default.

    Raises:
        ValueError: If the model holds DDP, FSDP, SyncBatchNorm or lazy parameters.
        TypeError: If `model` is not a module, or `group` is not a process group.

    Example:
        >>> loader = samestep.prepare(DataLoader(torch.ones(8, 3), batch_size=2))
        >>> model = torch.nn.Linear(3, 1).to(loader.device)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> reducer = samestep.GradientReducer(model)
        >>> for step in loader.steps(global_batch_size=4):
        ...     loss = reducer.backward(step, lambda batch: model(batch).square().mean())
        ...     optimizer.step()
    """

    def __init__(
        self, model: nn.Module, group: torch.distributed.ProcessGroup | None = None
    ) -> None:
        _check_model(model)
        parameters = list(model.parameters())
        self._model = model
        self._group = join("GradientReducer", group, parameters[0].device if parameters else None)
        ops._adopt_rank_0(self._group.name, parameters, list(model.buffers()))
        self._handle = ops._reduction()

    @property
    def bytes_sent(self) -> int:
        """The gradient bytes that this rank sent in the last step."""
        return self._handle.bytes_sent()

    def backward(self, step: Step, function: Callable[[Any], Any]) -> torch.Tensor:
        """Computes a step's gradients over all ranks, and stores them in `.grad`. Collective.

        Each `.grad` is overwritten with the weighted mean over the step's micro-batches, or with
        None if none of them reached the parameter, so `zero_grad()` is not needed. A rank without a
        micro-batch in this step must make the call too.

        Args:
            step: A step from `PreparedLoader.steps`.
            function: Takes one micro-batch, and returns its mean loss or `(mean loss, weight)`. The
                weight defaults to the sample count; for a mean over tokens, return their count.
                Weight 0 contributes nothing, even with a NaN loss.

        Returns:
            The step's weighted mean loss, which is equal on all ranks; 0 if all weights are 0.

        Raises:
            TypeError: If `step` is not a `Step`, or `function` returns no loss tensor.
            ValueError: If the loss is not one number, a weight is not from 0 to 2^64, the step was
                sharded for another group, or the ranks are at different steps.
            RuntimeError: If `function` failed on another rank. That rank raises its own error.

        Example:
            >>> loader = samestep.prepare(DataLoader(torch.tensor([[1.0], [3.0]]), batch_size=1))
            >>> model = torch.nn.Linear(1, 1).to(loader.device)
            >>> step = next(iter(loader.steps(2)))
            >>> loss = samestep.GradientReducer(model).backward(step, lambda x: model(x).mean())
            >>> model.weight.grad.item()
            2.0
        """
        if not isinstance(step, Step):
            raise TypeError(
                f"backward: step must be a Step; got a {type(step).__name__}. "
                "Iterate over loader.steps(global_batch_size)."
            )
        tables = [module._buffers for module in self._model.modules()]
        bindings = [(own, name, b) for own in tables for name, b in own.items() if b is not None]
        # The ops take signed seeds, and a step that release 0.1.0 pickled has an unsigned one.
        seed, layout = signed(step._seed), step._layout
        keys = [make_key(Purpose.STEP, seed, step.epoch, part.position) for part in step._parts]
        numbers = step.epoch, step.position, layout.slots, layout.ranks, layout.rank
        slot_keys = [(part.slot, key) for part, key in zip(step._parts, keys, strict=True)]
        parameters, buffers = list(self._model.parameters()), [buffer for *_, buffer in bindings]
        self._handle.begin(self._group.name, *numbers, slot_keys, parameters, buffers)
        try:
            with numpy_and_random_kept():
                for part, batch, key in zip(step._parts, step.batches, keys, strict=True):
                    self._handle.enter()
                    # enter() has keyed torch's generators, but C++ cannot reach Python's.
                    key_numpy_and_random(key)
                    loss, weight = _split(function(batch), part.samples)
                    if ops._needs_backward(loss, weight):
                        # The caller's autocast is meant for the forward computation only.
                        with torch.autocast(loss.device.type, enabled=False):
                            loss.backward()
                    _rebind(bindings)
                    self._handle.leave(loss, weight)
        except BaseException as error:
            _rebind(bindings)
            # With a reason, abandon() is collective and makes the other ranks raise too. Ctrl-C and
            # SystemExit give none, so that this process can end without waiting for the others.
            reason = ascii(error) if isinstance(error, Exception) else None
            self._handle.abandon(self._group.name, reason)
            raise
        return self._handle.finish(self._group.name)
