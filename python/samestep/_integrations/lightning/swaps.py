"""Follows what a validation during fit() does to the model.

A callback may swap in other weights when the validation starts, such as an average, and back when
it ends. A checkpoint from in between would go on training the wrong ones. And what a batch writes
must not stay, since each rank has other batches.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection

from samestep._base.dtensors import local
from samestep._base.patch import replaced
from samestep._train.model_state.kept import model_kept

SWAPPED = (
    "samestep: this checkpoint was saved during a validation for which a hook had changed the "
    "weights. If it had swapped in an average, training now goes on from that. Resume from an "
    "earlier checkpoint."
)


class ValidationEffects:
    """Make one before the validation's first hook."""

    def __init__(self, trainer: Any) -> None:
        self._module, self._callbacks = trainer.lightning_module, trainer.callbacks
        self._parameters = [p for p in self._module.parameters() if p.requires_grad]
        self._before = self._sample()
        self._changed: bool | None = None
        #: Lightning's own WeightAveraging callbacks whose average is in the module now.
        self._averages: set[Any] = set()
        #: The module's own buffers before the first batch and after the last.
        self._own: list[dict[str, torch.Tensor]] = []

    def _own_buffers(self) -> dict[str, torch.Tensor]:
        return {name: local(b).clone() for name, b in self._module.named_buffers(recurse=False)}

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Undoes a batch's writes. The module's own buffers may add up a metric, and so stay."""
        metrics = Metric, MetricCollection
        parts = [part for part in self._module.children() if not isinstance(part, metrics)]
        first = self._own[0] if self._own else self._own_buffers()
        with model_kept(parts):
            yield
        self._own = [first, self._own_buffers()]

    def end_batches(self) -> None:
        """Puts back those buffers too, unless a hook has set them since."""
        for name, now in self._module.named_buffers(recurse=False) if self._own else ():
            first, last = (buffers.get(name, local(now)) for buffers in self._own)
            if local(now).equal(last) and not last.equal(first) and name in self._own[1]:
                local(now).resize_(first.shape).copy_(first)

    def _sample(self) -> torch.Tensor:
        """A few bytes of each parameter. Writes to `.data` show in nothing but the values."""
        heads = (local(p).detach().flatten()[:8].clone() for p in self._parameters)
        parts = [head.view(torch.uint8).to(self._module.device) for head in heads]
        return torch.cat(parts) if parts else torch.empty(0)

    def changed(self) -> bool:
        """Whether hooks have changed the weights. Ask before the first batch, which may too."""
        if self._changed is None:
            self._changed = not torch.equal(self._sample(), self._before)
        return self._changed

    @contextmanager
    def following(self) -> Iterator[None]:
        def swap(callback: Any, stock: Any, module: Any) -> None:
            stock(module)
            self._averages ^= {callback}

        with ExitStack() as stack:
            for callback in self._callbacks:
                if (stock := getattr(callback, "_swap_models", None)) is not None:
                    own = partial(swap, callback, stock)
                    stack.enter_context(replaced(callback, _swap_models=own))
            yield

    @contextmanager
    def undone(self) -> Iterator[bool]:
        """Swaps back what it can within the block, and yields whether weights still differ."""
        with ExitStack() as stack:
            for callback in list(self._averages):
                callback._swap_models(self._module)
                stack.callback(callback._swap_models, self._module)
            yield self.changed() and not torch.equal(self._sample(), self._before)
