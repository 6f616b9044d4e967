"""Saves what a Lightning run has logged, which callbacks and schedulers go on to read.

Lightning's checkpoints hold neither the last values nor the running means of the epoch. So after a
resume, EarlyStopping and ReduceLROnPlateau would see other numbers, or none.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from samestep._distributed.group import Group
from samestep._integrations.lightning.logs import already_equal

#: What a logged value was logged with, and what it has added up to.
_OPTIONS = "fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute"
_SUMS = "value", "cumulated_batch_size", "_forward_cache"


def running_sums(trainer: Any) -> dict[str, dict[str, Any]]:
    """Returns the epoch's sums so far. Lightning never changes their tensors, so none is copied."""
    results = trainer.fit_loop.epoch_loop._results
    return {
        key: {name: getattr(result, name) for name in _SUMS if hasattr(result, name)}
        for key, result in results.items()
        if not result.has_reset
    }


def moved(value: Any, device: torch.device | str) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), value)


def state_of(trainer: Any, sums: dict[str, dict[str, Any]], group: Group) -> dict[str, Any]:
    """`sums` are from running_sums(). Collective."""
    logged, objects = [], {}
    for key, own in sums.items():
        result = trainer.fit_loop.epoch_loop._results[key]
        options = {name: getattr(result.meta, name) for name in _OPTIONS}
        options.update(reduce_fx=result.meta.reduce_fx.__name__, sync_dist=result.meta.sync.should)
        shared = result.meta.sync.fn is already_equal
        logged.append((options, shared, own if result.is_tensor else None))
        if not result.is_tensor:
            objects[options["metric_attribute"]] = result.value.metric_state
    state = {"last": dict(trainer._logger_connector._callback_metrics), "logged": logged}
    return {**moved(state, "cpu"), "objects": group.gather(moved(objects, "cpu"))}


def load(trainer: Any, state: dict[str, Any], group: Group) -> None:
    module, results = trainer.lightning_module, trainer.fit_loop.epoch_loop._results
    state, parts = moved(state, module.device), dict(module.named_modules())
    trainer._logger_connector._callback_metrics.update(state["last"])
    # Each rank has its own part of a torchmetrics object. With fewer ranks, one takes several.
    for objects in state["objects"][group.rank :: group.size]:
        for name in objects.keys() & parts.keys():
            metric = parts[name]
            metric._update_count += 1
            metric._reduce_states(objects[name])
    for options, shared, sums in state["logged"]:
        # Otherwise the next batch would count as the epoch's first, which starts the sums anew.
        trainer._logger_connector._first_loop_iter = False
        value = parts.get(options["metric_attribute"]) if sums is None else sums["value"]
        if value is None:
            continue
        reduce = already_equal if shared else trainer.strategy.reduce
        results.log(value=value, batch_size=1, sync_dist_fn=reduce, **options)
        vars(results[f"{options['fx']}.{options['name']}"]).update(sums or {})
