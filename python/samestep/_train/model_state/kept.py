"""Lets a framework evaluate without a trace in the model.

Each rank evaluates other batches, so whatever a forward pass wrote would set the ranks apart.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from samestep._base.dtensors import local
from samestep._foreign.fsdp import is_sharded
from samestep._native import ops
from samestep._train.model_state.bindings import Bindings


@contextmanager
def model_kept(models: Sequence[nn.Module]) -> Iterator[None]:
    """Undoes what the block writes to the models, as a step does for its micro-batches."""
    modules = {id(module): module for model in models for module in model.modules()}
    parameters = [p for model in models if not is_sharded(model) for p in model.parameters()]
    buffers = [local(buffer) for model in models for buffer in model.buffers()]
    bindings = Bindings({str(key): module for key, module in modules.items()})
    kept = ops._keep_model(list(map(local, parameters)), buffers)
    try:
        yield
    finally:
        try:
            bindings.undo(kept.changed)
        finally:
            kept.restore()
