"""Makes flash-attn deterministic under a guard. It does not look at torch's switch."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import ModuleType
from typing import Any

import torch

#: transformers reads this in each forward pass, for whichever flash attention it uses.
_VARIABLE = "FLASH_ATTENTION_DETERMINISTIC"
#: The modules with the autograd functions of flash-attn 2 and 3, for models that call it directly.
_MODULES = "flash_attn.flash_attn_interface", "flash_attn_interface"


def _obeying(backward: Any) -> Any:
    @wraps(backward)
    def obey(context: Any, *gradients: Any) -> Any:
        # The forward pass has kept its argument `deterministic` there.
        if torch.are_deterministic_algorithms_enabled():
            context.deterministic = True
        return backward(context, *gradients)

    return staticmethod(obey)


@cache
def _make_obey(module: ModuleType) -> None:
    for item in vars(module).values():
        if isinstance(item, type) and torch.autograd.Function in item.__bases__:
            item.backward = _obeying(item.backward)  # type: ignore[attr-defined]


@contextmanager
def flash_attention_repeats() -> Iterator[None]:
    for module in filter(None, map(sys.modules.get, _MODULES)):
        _make_obey(module)
    before, os.environ[_VARIABLE] = os.environ.get(_VARIABLE), "1"
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)
        os.environ.update({} if before is None else {_VARIABLE: before})
