"""Initializes a model a module at a time, with weights that do not depend on its sharding."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from samestep._base.checks import seed_of, signed
from samestep._base.dtensors import copy_own_part, is_distributed, like, local
from samestep._base.generators import callers_generators_kept, key_caller
from samestep._base.nested import digest
from samestep._distributed.group import choose_device
from samestep._foreign.fsdp import reshard
from samestep._order.keys import make_key

_WHO = "initialize"
#: The names under which activation checkpointing and torch.compile hold the module that they wrap.
_WRAPPED = {"_checkpoint_wrapped_module", "_orig_mod"}
#: This rank's parts of the tensors that initialize() has gone through.
keyed = WeakTensorKeyDictionary()


def _inner_first(module: nn.Module, name: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Yields modules as Module.apply() takes them, with the names that they have unwrapped."""
    seen.add(id(module))
    for part, inner in module.named_children():
        if id(inner) not in seen:
            yield from _inner_first(inner, name if part in _WRAPPED else f"{name}.{part}", seen)
    if not _WRAPPED & module._modules.keys():
        yield name, module


def _slots(module: nn.Module) -> list[tuple[Any, str, torch.Tensor]]:
    """Returns the table and the name of each parameter and buffer in a module, at any depth."""
    tables: Any = (t for inner in module.modules() for t in (inner._parameters, inner._buffers))
    return [(t, name, item) for t in tables for name, item in t.items() if item is not None]


def _same_kind(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Makes `tensor` a parameter if `model` is one, and gives it the model's attributes."""
    made = nn.Parameter(tensor, model.requires_grad) if isinstance(model, nn.Parameter) else tensor
    vars(made).update({name: item for name, item in vars(model).items() if name != "_is_param"})
    return made


class _Wholes(TorchDispatchMode):
    """Whole stand-ins for a module's tensors. Each gets its memory only when an op first uses it.

    An outer module may initialize any tensor inside it, and there is no room for all of them.
    """

    def __init__(self, module: nn.Module, device: torch.device, blank: set[int]) -> None:
        super().__init__()
        self._slots, self._blank = _slots(module), blank
        self._wholes: dict[int, torch.Tensor] = {}
        #: The tensors whose stand-ins have no memory yet, by the stand-in's storage.
        self._unused: dict[torch.UntypedStorage, torch.Tensor] = {}
        #: The storages of the stand-ins that no op has written to.
        self._unwritten: set[torch.UntypedStorage] = set()
        for table, name, tensor in self._slots:
            if id(tensor) not in self._wholes:
                whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                self._wholes[id(tensor)] = _same_kind(tensor, whole)
                self._unused[whole.untyped_storage()] = tensor
                self._unwritten.add(whole.untyped_storage().resize_(0))
            table[name] = self._wholes[id(tensor)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for used in tree_leaves((args, kwargs)):
            dense = isinstance(used, torch.Tensor) and used.layout == torch.strided
            if dense and (tensor := self._unused.pop(used.untyped_storage(), None)) is not None:
                self._fill(used.untyped_storage(), tensor)
        for target in tree_leaves((args[:1], (kwargs or {}).get("out"))):
            if op._schema.is_mutable and getattr(target, "layout", None) == torch.strided:
                self._unwritten.discard(target.untyped_storage())
        return op(*args, **(kwargs or {}))

    def _fill(self, storage: torch.UntypedStorage, tensor: Any) -> None:
        storage.resize_(tensor.numel() * tensor.element_size())
        whole = torch.empty(0, dtype=tensor.dtype, device=storage.device).set_(storage)
        if id(tensor) in self._blank:
            # NaN shows afterwards whether any element was left out.
            whole.fill_(torch.nan if whole.is_floating_point() else 0)
        else:
            values = tensor.full_tensor() if is_distributed(tensor) else tensor
            whole.view(tensor.shape).copy_(values)

    def keep(self) -> None:
        """Copies this rank's part of each stand-in that was used into the model's own tensor."""
        for table, name, tensor in self._slots:
            if (whole := table[name]).untyped_storage() not in self._unused:
                if whole.shape != tensor.shape:
                    raise ValueError(
                        f"{_WHO}: {name} must keep its shape {tuple(tensor.shape)}; got "
                        f"{tuple(whole.shape)}. Fill it in place."
                    )
                copy_own_part(_WHO, tensor, whole)
                if whole.untyped_storage() not in self._unwritten and not whole.isnan().any():
                    self._blank.discard(id(tensor))

    def restore(self) -> None:
        for table, name, tensor in self._slots:
            table[name] = tensor


def initialize(
    model: nn.Module,
    function: Callable[[nn.Module], Any] | None = None,
    *,
    seed: int,
    device: torch.device | str | None = None,
) -> nn.Module:
    """Gives a model the same first weights, however it is sharded. Collective if it is.

    It is meant for a model that was built on the meta device, because no rank could hold it. Inner
    modules come first, as in `Module.apply`. For each, it calls `reset_parameters()` and then
    `function`, under generators seeded from `seed` and the module's name. They see whole tensors,
    of which each rank keeps its shard, so memory holds one module's at a time. Tied parameters stay
    tied, with the values of the last module that fills them. The caller's generators do not move.

    Args:
        model: Any model, before or after `fully_shard`.
        function: Takes a module, and fills its tensors or those inside it. For a model of
            transformers, pass `model._init_weights`.
        seed: Any integer; it counts modulo 2^64.
        device: Where to draw, and to put the tensors of the meta device; this rank's by default.

    Returns:
        `model`, changed in place.

    Raises:
        ValueError: If a tensor of the meta device was not filled, or was given another shape.
        TypeError: If `model` is not a module, or `seed` is not an integer.

    Example:
        >>> with torch.device("meta"):
        ...     model = torch.nn.Linear(3, 2)
        >>> model = samestep.initialize(model, seed=0, device="cpu")
        >>> other = samestep.initialize(torch.nn.Linear(3, 2), seed=0, device="cpu")
        >>> torch.equal(model.weight, other.weight)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"{_WHO}: model must be a Module; got {model!r:.80}. Pass the model.")
    seed, chosen = signed(seed_of(_WHO, "seed", seed)), choose_device(device)
    reshard(model)
    blank = set()
    for _, _, tensor in _slots(model):
        if tensor.is_meta:
            # Swapping keeps the object, which FSDP, an optimizer and tied modules refer to.
            own = like(tensor, torch.zeros_like(local(tensor), device=chosen))
            torch.utils.swap_tensors(tensor, _same_kind(tensor, own))
            blank.add(id(tensor))
    with callers_generators_kept(), torch.no_grad():
        for name, module in _inner_first(model, "", set()):
            resets = (getattr(module, n, None) for n in ("reset_parameters", "_reset_parameters"))
            reset, wholes = next(filter(None, resets), None), _Wholes(module, chosen, blank)
            key_caller(chosen, make_key("initial weights", seed, slot=digest(name)))
            with ExitStack() as stack:
                stack.callback(wholes.restore)
                with wholes:
                    if reset is not None:
                        reset()
                    if function is not None:
                        function(module)
                wholes.keep()
    named = (*model.named_parameters(), *model.named_buffers())
    if left := [name for name, tensor in named if id(tensor) in blank]:
        raise ValueError(
            f"{_WHO}: {len(left)} tensors of the meta device were not filled, such as {left[0]}. "
            "Give its module a reset_parameters(), or fill it in `function`."
        )
    keyed.update({local(tensor): True for _, tensor in named})
    return model
