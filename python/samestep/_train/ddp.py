"""What prepare() does to a model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samestep._distributed.group import Group
from samestep._foreign.fsdp import is_sharded


class UnprefixedDDP(DistributedDataParallel):
    """DDP whose state has the names of the model inside it, without the prefix "module.".

    A model is wrapped only on several ranks. With the prefix, a state saved on one rank would not
    load on several, nor the reverse.
    """

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        return self.module.load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # When this is part of another module, such as torch.compile's wrapper, torch bypasses
        # load_state_dict() and descends into `self.module`. The names need their "module." for
        # that.
        own = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        state_dict.update({f"{prefix}module.{key[len(prefix) :]}": own[key] for key in own})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def check_models(models: list[nn.Module], ddp_kwargs: Any) -> None:
    if ddp_kwargs is not None and not isinstance(ddp_kwargs, Mapping):
        raise TypeError(f"prepare: ddp_kwargs must be a dict; got {ddp_kwargs!r}. Pass one.")
    if any(isinstance(model, DistributedDataParallel) for model in models):
        raise ValueError("prepare: the model is in DDP already. Prepare the plain model, once.")


def prepare_model(
    model: nn.Module, group: Group, device: torch.device, ddp_kwargs: Mapping[str, Any] | None
) -> nn.Module:
    """Moves a model to the device, and wraps it in DDP if there are gradients to exchange.

    A model without a trainable parameter stays unwrapped, because DDP would refuse it. One that
    FSDP has sharded is left as it is.
    """
    if is_sharded(model):
        return model
    model = model.to(device)
    if group.process_group is None or not any(p.requires_grad for p in model.parameters()):
        return model
    defaults: dict[str, Any] = {"process_group": group.process_group}
    if device.type != "cpu":
        defaults["device_ids"] = [device.index]
    return UnprefixedDDP(model, **{**defaults, **(ddp_kwargs or {})})


def unwrap(model: nn.Module) -> nn.Module:
    """Takes a model out of the DDP wrapper that `prepare` puts around it on several ranks.

    Args:
        model: Any module.

    Returns:
        The module inside DistributedDataParallel, or `model` itself if it is not wrapped.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> samestep.unwrap(samestep.prepare(model)) is model
        True
    """
    while isinstance(model, DistributedDataParallel):
        model = model.module
    return model


def bare_model(value: Any) -> Any:
    """Removes DDP's and torch.compile's wrappers from a model.

    They prefix the names in its state, so the checkpoint would load only into a model that is
    wrapped in the same way.
    """
    while isinstance(value, nn.Module):
        if (inner := getattr(value, "_orig_mod", unwrap(value))) is value:
            break
        value = inner
    return value
