"""GradientReducer: runs the caller's loss function; the sums are made in C++."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from samestep._checks import signed
from samestep._group import join
from samestep._loader.step import Step
from samestep._native import ops
from samestep._rng import Purpose, key_numpy_and_random, make_key, numpy_and_random_kept

_Binding = tuple[dict[str, Any], str, torch.Tensor]


def _check_model(model: nn.Module) -> None:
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
    """Makes `self.count = self.count + 1` look like a change in place, which C++ can follow."""
    for buffers, name, original in bindings:
        now = buffers.get(name)
        if now is not original and now is not None and now.shape == original.shape:
            with torch.no_grad():
                buffers[name] = original.copy_(now)


class GradientReducer:
    """Takes the place of DDP, with gradients whose bits do not depend on the number of ranks.

    Making one is collective: all ranks start from rank 0's parameters and buffers.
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
        """Collective. Overwrites `.grad` with the step's weighted mean, and returns that loss.

        `function(batch)` returns a micro-batch's mean loss, or `(mean loss, weight)`; the weight
        defaults to its sample count. It runs under generators seeded from the micro-batch's key.
        """
        if not isinstance(step, Step):
            raise TypeError(
                f"backward: step must be a Step; got a {type(step).__name__}. Iterate over "
                "loader.steps(global_batch_size)."
            )
        bindings = [
            (module._buffers, name, buffer)
            for module in self._model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]
        # A step that release 0.1.0 pickled has an unsigned seed.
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
                    key_numpy_and_random(key)
                    loss, weight = _split(function(batch), part.samples)
                    if ops._needs_backward(loss, weight):
                        with torch.autocast(loss.device.type, enabled=False):
                            loss.backward()
                    _rebind(bindings)
                    self._handle.leave(loss, weight)
        except BaseException as error:
            _rebind(bindings)
            # After Ctrl-C nobody should wait for the other ranks.
            reason = ascii(error) if isinstance(error, Exception) else None
            self._handle.abandon(self._group.name, reason)
            raise
        return self._handle.finish(self._group.name)
