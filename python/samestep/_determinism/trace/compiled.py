"""Lets an op-level trace see the regions that torch.compile makes, whose fused kernels are no ops.

A region is wrapped only after its compiler has returned it, so what is compiled stays the same.
This relies on `OutputGraph.call_user_compiler`, which is private to torch; a test fails if it
moves.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from samestep._base.dtensors import local
from samestep._native import ops


def _tensors(values: Any) -> list[torch.Tensor]:
    return [local(value) for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _backward_node(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
    """Returns the one autograd node of a compiled region. An output may be a view of its result."""
    earlier = {tensor.grad_fn for tensor in inputs}
    for node in (tensor.grad_fn for tensor in outputs):
        while node is not None and node not in earlier:
            if node.name() == "CompiledFunctionBackward":
                return node
            node = node.next_functions[0][0] if len(node.next_functions) == 1 else None
    return None


def _recorded(region: Callable[..., Any], name: bytes, source: bytes) -> Callable[..., Any]:
    @functools.wraps(region)
    def record(*args: Any) -> Any:
        inputs, outputs = _tensors(args), []
        digest = ops._enter_region(name, source, inputs, 0)
        try:
            result = region(*args)
            outputs = _tensors(result)
        finally:
            ops._leave_region(outputs)
        if digest and (node := _backward_node(inputs, outputs)) is not None:

            def before(gradients: Any) -> None:
                ops._enter_region(name, source, _tensors(gradients), digest)

            node.register_prehook(before)
            node.register_hook(lambda results, gradients: ops._leave_region(_tensors(results)))
        return result

    return record


def _wrap_compiler(undo: ExitStack) -> None:
    from torch._dynamo.output_graph import OutputGraph

    stock = OutputGraph.call_user_compiler

    def compile_and_wrap(graph: Any, *args: Any, **kwargs: Any) -> Any:
        code = graph.root_tx.f_code
        name = f"compiled region {graph.dynamo_compile_id} ({code.co_name})"
        source = f"{code.co_filename}:{code.co_firstlineno}".encode(errors="replace")
        return _recorded(stock(graph, *args, **kwargs), name.encode(errors="replace"), source)

    OutputGraph.call_user_compiler = compile_and_wrap  # type: ignore[method-assign,assignment]
    undo.callback(setattr, OutputGraph, "call_user_compiler", stock)


@contextmanager
def compiled_regions_observed() -> Iterator[None]:
    """Has the regions that are compiled within the block report to any op-level trace."""
    with ExitStack() as undo:
        stock = torch.compile

        @functools.wraps(stock)
        def first_compile(*args: Any, **kwargs: Any) -> Any:
            if torch.compile is first_compile:
                torch.compile = stock
                _wrap_compiler(undo)
            return stock(*args, **kwargs)

        # The compiler reads its settings as it is imported, so that must not happen any earlier
        # than it would without a trace.
        if "torch._dynamo" in sys.modules:
            _wrap_compiler(undo)
        else:
            torch.compile = first_compile
            undo.callback(setattr, torch, "compile", stock)
        yield
