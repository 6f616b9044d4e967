"""What samestep knows about the insides of `datasets`. It never imports it."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from samestep._base.checks import keeps

#: The stages that go by a row's number, and the calls that add them.
_NUMBERED = {
    "SkipExamplesIterable": "skip()",
    "TakeExamplesIterable": "take()",
    "CyclingMultiSourcesExamplesIterable": "interleave_datasets()",
}


_ABSENT = type("Absent", (), {})


def class_named(name: str) -> Any:
    """Returns that class of `datasets`, for use with isinstance().

    If the program has not imported `datasets`, no object can be of its classes. The result is then
    a class without instances, so that samestep need not depend on the library.
    """
    return getattr(sys.modules.get("datasets"), name, _ABSENT)


def is_plain_table(dataset: Any) -> bool:
    """Tells a `datasets.Dataset` that runs no code of the caller's when a row is read."""
    table = keeps(dataset, class_named("Dataset"), "__getitem__", "__getitems__", "_getitem")
    return table and dataset.format["type"] != "custom"


def selected_rows(table: Any) -> Any:
    """Returns which rows select(), shuffle() or filter() have kept, or None if all in sequence.

    Those methods leave the Arrow table as it is.
    """
    return None if table._indices is None else table._indices.column(0).to_numpy()


def is_split_by_node(stream: Any) -> bool:
    return getattr(stream, "_distributed", None) is not None


def _is_stage(node: Any, kind: str) -> bool:
    return isinstance(node, getattr(sys.modules["datasets.iterable_dataset"], kind))


def is_stream(stream: Any) -> bool:
    return isinstance(stream, class_named("IterableDataset"))


def _nodes(node: Any) -> Iterator[Any]:
    """A stream and every stage of it."""
    yield node
    stages = [getattr(node, name, None) for name in ("_ex_iterable", "ex_iterable")]
    for stage in (*stages, *getattr(node, "ex_iterables", ())):
        if stage is not None:
            yield from _nodes(stage)


def has_shuffle_buffer(stream: Any) -> bool:
    """Tells whether the stream shuffles through a buffer.

    `datasets` leaves that buffer out of its state, so restoring the state would lose rows.
    """
    return any(_is_stage(node, "BufferShuffledExamplesIterable") for node in _nodes(stream))


def stage_unfit_for_lanes(stream: Any) -> str | None:
    """Names a stage whose rows depend on their number in the whole stream, which no lane knows."""
    for node in _nodes(stream) if is_stream(stream) else ():
        for kind, call in _NUMBERED.items():
            if _is_stage(node, kind):
                return call
        if getattr(node, "with_indices", False):
            return "with_indices=True"
    return None


def file_names(stream: Any) -> list[str]:
    """Returns the stream's files in the sequence that it reads them, or none if unknown.

    Their folders are left out, so that ranks agree even if they keep the files in different ones.
    """
    nodes = _nodes(stream) if is_stream(stream) else ()
    arguments = [value for node in nodes for value in getattr(node, "kwargs", {}).values()]
    items = [item for value in arguments if isinstance(value, list) for item in value]
    return [item.rpartition("/")[2] for item in items if isinstance(item, str)]


class FileEnds:
    """Notes where a stream's files end, so that a resume need not open a finished file.

    A state of `datasets` may say "after all n rows of file i", and restoring that reads the whole
    file only to skip it. moved_on() rewrites such a state to "at the start of file i + 1". This
    class patches the stream, which must therefore be a private copy.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._ends: set[tuple[Any, Any]] = set()
        nodes = list(_nodes(stream))
        if any(hasattr(node, "ex_iterables") for node in nodes):
            # In a mix of sources each numbers its files from 0, so an end could be taken for that
            # of another source's file. Watch nothing, which leaves states as they are.
            return
        for name in ("generate_tables_fn", "generate_examples_fn"):
            if hasattr(nodes[-1], name):
                setattr(nodes[-1], name, self._watching(getattr(nodes[-1], name)))

    def _watching(self, read_file: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        """Wraps the function that reads a file, to note the stream's counters when a file ends."""

        def watched(**arguments: Any) -> Iterator[Any]:
            yield from read_file(**arguments)
            live = getattr(self._stream, "_state_dict", {})
            while "examples_iterable" in live:
                live = live["examples_iterable"]
            if "shard_idx" in live:
                self._ends.add((live["shard_idx"], live.get("shard_example_idx")))

        return watched

    def moved_on(self, state: Any) -> Any:
        """Returns `state`, with each known end of a file replaced by the start of the next."""
        if not isinstance(state, dict):
            return state
        if (state.get("shard_idx"), state.get("shard_example_idx")) in self._ends:
            return {**state, "shard_idx": state["shard_idx"] + 1, "shard_example_idx": 0}
        return {name: self.moved_on(value) for name, value in state.items()}
