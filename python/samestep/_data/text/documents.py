"""Finds the per-token columns of a dataset's documents, for Packed."""

import warnings
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from samestep._base.checks import numbers
from samestep._foreign.datasets import selected_rows
from samestep._native import Fetched

_TOKENIZE = "Tokenize it first: dataset.map(lambda rows: tokenizer(rows['text']), batched=True)."


def _no_column(column: str, names: Any) -> ValueError:
    return ValueError(
        f"Packed: there is no column {column!r}, only {list(names)}. "
        f"Pass column=. Text? {_TOKENIZE}"
    )


def _null_row(column: str, row: int) -> ValueError:
    return ValueError(
        f"Packed: {column!r} must hold tokens in every row; row {row} is or holds null. "
        "Drop such rows with dataset.filter."
    )


class _ArrowColumn:
    """One column of a `datasets.Dataset`, read straight from Arrow.

    Lengths come from the column's offsets, and tokens from its mapped memory, so that no document
    has to be turned into Python objects.
    """

    def __init__(self, dataset: Any, column: str, whole: bool) -> None:
        import pyarrow as pa

        if column not in dataset.column_names:
            raise _no_column(column, dataset.column_names)
        data = dataset.data.column(column)
        lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
        kinds = [pa.types.is_integer]
        if not whole:
            kinds += [pa.types.is_floating, pa.types.is_boolean]
        if not (isinstance(data.type, lists) and any(kind(data.type.value_type) for kind in kinds)):
            what = "integers" if whole else "numbers"
            remedy = _TOKENIZE if whole else "Leave it out of keep."
            raise TypeError(
                f"Packed: {column!r} must hold lists of {what}; got {data.type}. {remedy}"
            )
        self._chunks = [chunk for chunk in data.chunks if len(chunk)]
        self._tokens: dict[int, torch.Tensor] = {}
        self._which = np.repeat(np.arange(len(self._chunks)), list(map(len, self._chunks)))
        self._starts, self.lengths = np.empty((2, len(data)), np.int64)
        null = np.zeros(len(data), bool)
        at = 0
        for chunk in self._chunks:
            if isinstance(data.type, pa.FixedSizeListType):
                offsets = (np.arange(len(chunk) + 1) + chunk.offset) * data.type.list_size
            else:
                offsets = chunk.offsets.to_numpy()
            rows = slice(at, at := at + len(chunk))
            self._starts[rows], self.lengths[rows] = offsets[:-1], np.diff(offsets)
            if chunk.null_count:
                null[rows] = chunk.is_null().to_numpy(zero_copy_only=False)
            if chunk.values.null_count:
                null_tokens = chunk.values.is_null().to_numpy(zero_copy_only=False)
                null[rows] |= np.diff(np.append(0, null_tokens.cumsum())[offsets]) > 0
        if (kept := selected_rows(dataset)) is not None:
            self._which, self._starts = self._which[kept], self._starts[kept]
            self.lengths, null = self.lengths[kept], null[kept]
        if null.any():
            raise _null_row(column, int(null.argmax()))

    def _tokens_of(self, chunk: int) -> torch.Tensor:
        """Returns all tokens of one chunk as a flat tensor, which must only be read."""
        if chunk not in self._tokens:
            values = self._chunks[chunk].values
            # Nulls can remain in rows that were filtered out, and NumPy cannot view them as
            # integers.
            if values.null_count:
                values = values.fill_null(False if values.type == "bool" else 0)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                self._tokens[chunk] = torch.from_numpy(values.to_numpy(zero_copy_only=False))
        return self._tokens[chunk]

    def fetch(self, segments: Any) -> Fetched:
        documents = segments[:, 0]
        chunks, which = np.unique(self._which[documents], return_inverse=True)
        tensors = [self._tokens_of(chunk) for chunk in chunks.tolist()]
        starts = self._starts[documents] + segments[:, 1]
        return tensors, torch.from_numpy(which), torch.from_numpy(starts)


def _check_lengths(column: str, lengths: Any, tokens: Any, first_row: int = 0) -> None:
    if (rows := np.flatnonzero(np.not_equal(lengths, tokens))).size:
        raise ValueError(
            f"Packed: {column!r} must have one value for each token; row {first_row + rows[0]} has "
            f"{lengths[rows[0]]} for {tokens[rows[0]]} tokens. Align it, or remove the column."
        )


class ArrowDocuments:
    """The documents of a `datasets.Dataset`. `columns` are the tokens' and then any others."""

    def __init__(self, dataset: Any, columns: Sequence[str], whole: int) -> None:
        """The first `whole` columns must hold integers."""
        self._columns = [_ArrowColumn(dataset, name, i < whole) for i, name in enumerate(columns)]
        self.lengths = self._columns[0].lengths
        for name, column in zip(columns, self._columns, strict=True):
            _check_lengths(name, column.lengths, self.lengths)

    @staticmethod
    def listed(dataset: Any) -> set[str]:
        """The names of the columns that hold lists."""
        return {field.name for field in dataset.data.schema if hasattr(field.type, "value_field")}

    def fetch(self, segments: Any) -> list[Fetched]:
        """Returns each column's values for the segments, a table of document, offset and length."""
        return [column.fetch(segments) for column in self._columns]


class RowDocuments:
    """The documents of any other dataset, whose rows are token lists or dicts that hold them.

    It asks for every row once at the start, since only that tells their lengths. An array is never
    converted whole, for it may be a memory-mapped file.
    """

    def __init__(self, dataset: Any, columns: Sequence[str], whole: int) -> None:
        self._dataset, self._columns, self._whole = dataset, columns, whole
        self._floats = [False] * len(columns)
        self.lengths = np.empty(len(dataset), np.int64)
        for row in range(len(dataset)):
            for i, values in enumerate(document := self._read(row)):
                mapped = isinstance(values, (np.ndarray, torch.Tensor)) and values.ndim > 0
                some = self._numbers(row, i, values[:1] if mapped else values)
                self._floats[i] |= some.is_floating_point()
                _check_lengths(columns[i], [len(values)], [len(document[0])], row)
            self.lengths[row] = len(document[0])

    @staticmethod
    def listed(dataset: Any) -> set[str]:
        """The names of the columns that hold lists, in the first row."""
        first = dataset[0] if len(dataset) else None
        items = first.items() if isinstance(first, Mapping) else ()
        sized = {k: v for k, v in items if isinstance(v, Sized) and not isinstance(v, str)}
        return {name for name, value in sized.items() if getattr(value, "ndim", None) != 0}

    def _read(self, row: int) -> list[Any]:
        document = self._dataset[row]
        named = document if isinstance(document, Mapping) else {self._columns[0]: document}
        for column in self._columns:
            if column not in named:
                raise _no_column(column, named)
            if named[column] is None:
                raise _null_row(column, row)
            if isinstance(named[column], str):
                raise TypeError(
                    f"Packed: a document must be a list of integers; row {row} is text. {_TOKENIZE}"
                )
        return [named[column] for column in self._columns]

    def _numbers(self, row: int, i: int, values: Any) -> torch.Tensor:
        name = f"row {row}" if i == 0 else f"{self._columns[i]!r} of row {row}"
        if i < self._whole:
            return numbers("Packed", name, values, whole=True)
        real = numbers("Packed", name, values, whole=False)
        given = torch.as_tensor(values if torch.is_tensor(values) else np.array(values))
        is_real = len(real) and (self._floats[i] or given.is_floating_point())
        return real if is_real else given.long().cpu()

    def fetch(self, segments: Any) -> list[Fetched]:
        """Returns each column's values for the segments, a table of document, offset and length."""
        pieces: list[list[torch.Tensor]] = [[] for _ in self._columns]
        for row, offset, length in segments.tolist():
            for i, values in enumerate(self._read(row)):
                pieces[i].append(self._numbers(row, i, values[offset : offset + length]))
        which = torch.arange(len(segments), device="cpu")
        return [(column, which, torch.zeros_like(which)) for column in pieces]
