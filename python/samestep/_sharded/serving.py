"""Lets ranks evaluate a sharded model when only some have a batch, or their passes differ."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from samestep._group import Group
from samestep._sharded.fsdp import Sharding

_WHO = "evaluation"


@contextmanager
def gathers_served(model: nn.Module, group: Group) -> Iterator[None]:
    """Makes all ranks take part in each all-gather that any needs within the block. Collective."""
    sharding = Sharding(list(model.modules()))
    sharding.start()

    def meet(wanted: str = "", gather: Callable[[], Any] = bool) -> Any:
        """Returns the result of `gather`. Without one, it tells whether any rank is still busy."""
        numbers = sorted(set(group.agree(_WHO, {}, "", wanted)) - {""})
        result = bool(numbers)
        for number in numbers:
            if number == wanted:
                result = gather()
            else:
                sharding.units[int(number)].serve()
        return result

    with ExitStack() as stack:
        stack.callback(sharding.settle, reshard=True)
        for number, unit in enumerate(sharding.units):
            stack.enter_context(unit.steered(partial(meet, str(number)), lambda *unused: None))
        with group.failing_together(_WHO):
            yield
        while meet():
            pass
