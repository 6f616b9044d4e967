"""Makes what a LightningModule logs in its steps the same on any number of ranks.

Calls of `self.log` are noted instead of made, shared, and then made on every rank. So `sync_dist`
is not needed, and cannot make ranks with unequally many micro-batches wait for each other.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any, NamedTuple

import torch

from samestep._frameworks.common import replaced
from samestep._group import Group

#: The first parameters of LightningModule.log, which a caller may pass by position.
_PARAMETERS = "name", "value", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx"


class _Call(NamedTuple):
    name: str
    #: A number or, for one of torchmetrics' objects, its name in the module.
    value: Any
    batch_size: int
    options: dict[str, Any]


def _already_equal(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


def _merged(calls: list[_Call]) -> _Call:
    """Returns one call that stands for a step's calls with one name."""
    values, sizes = [call.value for call in calls], [call.batch_size for call in calls]
    reduction = calls[0].options.get("reduce_fx", "mean")
    kind = str(getattr(reduction, "__name__", reduction)).lower()
    if isinstance(values[0], str):
        value: Any = values[0]
    elif kind in ("sum", "max", "min"):
        value = {"sum": sum, "max": max, "min": min}[kind](values)  # type: ignore[operator]
    else:
        value = sum(v * size for v, size in zip(values, sizes, strict=True)) / max(1, sum(sizes))
    return calls[0]._replace(value=value, batch_size=sum(sizes))


class Logs:
    """The calls of one training step, or of one round of an evaluation."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._calls: list[_Call] = []

    @contextmanager
    def noted(self, samples: int) -> Iterator[None]:
        """Notes the calls of a batch of so many samples."""
        module = self._module

        def log(*args: Any, **kwargs: Any) -> None:
            options = {**dict(zip(_PARAMETERS, args, strict=False)), **kwargs}
            name, value = options.pop("name"), options.pop("value")
            if isinstance(value, torch.nn.Module):
                value = next((path for path, part in module.named_modules() if part is value), None)
                valid = value is not None
            else:
                valid = value.numel() == 1 if torch.is_tensor(value) else isinstance(value, Number)
            if not valid:
                raise ValueError(
                    f"LightningStrategy: self.log needs one number, or a Metric that is an "
                    f"attribute of the module; got {value!r:.80} as {name!r}. Log its mean."
                )
            for key in ("sync_dist", "sync_dist_group", "rank_zero_only", "enable_graph"):
                options.pop(key, None)
            value = value.detach().clone() if isinstance(value, torch.Tensor) else value
            self._calls.append(
                _Call(name, value, int(options.pop("batch_size", None) or samples), options)
            )

        with replaced(module, log=torch.compiler.disable(log)):
            yield

    def share(self, group: Group, strategy: Any, merge: bool) -> None:
        """Makes all ranks' calls, one by one or merged by name. Collective."""
        own = [
            c if isinstance(c.value, str) else c._replace(value=float(c.value)) for c in self._calls
        ]
        calls = [call for theirs in group.gather(own) for call in theirs]
        if merge:
            names = dict.fromkeys(call.name for call in calls)
            calls = [_merged([call for call in calls if call.name == name]) for name in names]
        # Lightning advises sync_dist wherever it is off, and keeps the function that it finds here.
        with replaced(strategy, reduce=_already_equal):
            for name, value, batch_size, options in calls:
                value = self._module.get_submodule(value) if isinstance(value, str) else value
                self._module.log(name, value, batch_size=batch_size, sync_dist=True, **options)
