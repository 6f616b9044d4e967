"""Lets ranks evaluate a sharded model when only some have a batch, or their passes differ."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn

from samestep._distributed.group import join
from samestep._foreign.fsdp import Sharding

_WHO = "evaluating"


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Lets each rank run a sharded model as it likes, outside a step. Collective for such a model.

    FSDP expects all ranks to run the same modules in the same sequence. Otherwise it hangs or, as
    between experts of one shape, silently mixes up their parameters. Within this block, all ranks
    take part in each all-gather that any needs, and at its end each waits for the others. The model
    then holds its shards again. For a plain model it does nothing.

    Run only forward passes in the block, and gather their results after it. It does not call
    `eval()`, or turn gradients off.

    Args:
        model: Any module.

    Returns:
        A context manager, for a `with` statement.

    Raises:
        TypeError: If `model` is not a module.
        RuntimeError: If the block has failed on another rank. That rank raises its own error.

    Example:
        >>> model = torch.nn.Linear(3, 1)
        >>> with torch.no_grad(), samestep.evaluating(model):
        ...     model(torch.ones(2, 3)).shape
        torch.Size([2, 1])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"{_WHO}: model must be a Module; got {model!r:.80}. Pass the model.")
    sharding = Sharding(list(model.modules()))
    if not sharding.units:
        yield
        return
    group = join(_WHO, sharding.units[0].mesh)
    sharding.start()
    meeting = False

    def meet(wanted: str = "", gather: Callable[[], Any] = bool) -> Any:
        """Returns the result of `gather`. Without one, it tells whether any rank is still busy."""
        nonlocal meeting
        meeting = True
        numbers = sorted(set(group.agree(_WHO, {}, "", wanted)) - {""})
        result = bool(numbers)
        for number in numbers:
            if number == wanted:
                result = gather()
            else:
                sharding.units[int(number)].serve()
        meeting = False
        return result

    with ExitStack() as stack:
        stack.callback(sharding.settle, reshard=True)
        for number, unit in enumerate(sharding.units):
            stack.enter_context(unit.steered(partial(meet, str(number)), lambda *unused: None))
        try:
            yield
        except Exception:
            # Of a failure in a meeting, the other ranks know already or cannot be told.
            with nullcontext() if meeting else group.failing_together(_WHO, same_type=False):
                raise
        while meet():
            pass
