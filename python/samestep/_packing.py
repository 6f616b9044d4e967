"""Packed: finds the documents' tokens. C++ plans the rows and fills them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from samestep._checks import choice, integer, keeps, numbers
from samestep._loader.tables import class_named
from samestep._native import ops

_COLUMNS = ("input_ids", "labels", "position_ids", "segment_ids")
_TOKENIZE = "Tokenize it first: dataset.map(lambda rows: tokenizer(rows['text']), batched=True)."


class Segment(NamedTuple):
    """`length` tokens of a document, from its token `offset`."""

    document: int
    offset: int
    length: int


def _no_column(column: str, names: Any) -> ValueError:
    return ValueError(
        f"Packed: there is no column {column!r}, only {list(names)}. Pass column=. Text? "
        f"{_TOKENIZE}"
    )


def _null_row(column: str, row: int) -> ValueError:
    return ValueError(
        f"Packed: {column!r} must hold tokens in every row; row {row} is or holds null. Drop such "
        "rows with dataset.filter."
    )


class _ArrowTokens:
    """Reads lengths from a column's offsets, and tokens from its mapped memory."""

    def __init__(self, dataset: Any, column: str) -> None:
        import pyarrow as pa

        if column not in dataset.column_names:
            raise _no_column(column, dataset.column_names)
        data = dataset.data.column(column)
        lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
        if not (isinstance(data.type, lists) and pa.types.is_integer(data.type.value_type)):
            raise TypeError(
                f"Packed: {column!r} must hold lists of integers; got {data.type}. {_TOKENIZE}"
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
        if dataset._indices is not None:  # After select, shuffle or filter.
            kept = dataset._indices.column(0).to_numpy()
            self._which, self._starts = self._which[kept], self._starts[kept]
            self.lengths, null = self.lengths[kept], null[kept]
        if null.any():
            raise _null_row(column, int(null.argmax()))

    def _tokens_of(self, chunk: int) -> torch.Tensor:
        if chunk not in self._tokens:
            values = self._chunks[chunk].values
            values = values.fill_null(0) if values.null_count else values
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                self._tokens[chunk] = torch.from_numpy(values.to_numpy())
        return self._tokens[chunk]

    def locate(self, documents: Any) -> tuple[list[torch.Tensor], Any, Any]:
        """Some flat tensors, and for each document the one that holds it and its start there."""
        chunks, which = np.unique(self._which[documents], return_inverse=True)
        return [self._tokens_of(chunk) for chunk in chunks.tolist()], which, self._starts[documents]


class _RowTokens:
    """Reads any other dataset, whose rows are tokens or dicts of them. It reads all once."""

    def __init__(self, dataset: Any, column: str) -> None:
        self._dataset, self._column = dataset, column
        self.lengths = np.array([len(self._read(row)) for row in range(len(dataset))], np.int64)

    def _read(self, row: int) -> torch.Tensor:
        tokens = self._dataset[row]
        if isinstance(tokens, Mapping):
            if self._column not in tokens:
                raise _no_column(self._column, tokens)
            tokens = tokens[self._column]
        if tokens is None:
            raise _null_row(self._column, row)
        if isinstance(tokens, str):
            raise TypeError(
                f"Packed: a document must be a list of integers; row {row} is text. {_TOKENIZE}"
            )
        return numbers("Packed", f"row {row}", tokens, whole=True)

    def locate(self, documents: Any) -> tuple[list[torch.Tensor], Any, Any]:
        tokens = [self._read(row) for row in documents.tolist()]
        return tokens, np.arange(len(tokens)), np.zeros(len(tokens), np.int64)


class Packed(Dataset[dict[str, torch.Tensor]]):
    """Documents of tokens as a map-style dataset of rows of one length.

    "best_fit" splits only documents longer than a row; "concat" joins all and cuts. A row has
    `input_ids`, `labels` (unshifted; -100 on padding and on each segment's first token),
    `position_ids` (from 0 in each segment) and `segment_ids` (from 1; 0 is padding).
    """

    def __init__(
        self,
        dataset: Any,
        length: int,
        *,
        strategy: Literal["best_fit", "concat"] = "best_fit",
        column: str = "input_ids",
    ) -> None:
        choice("Packed", "strategy", strategy, ("best_fit", "concat"))
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexed or isinstance(dataset, (IterableDataset, Mapping)):
            raise TypeError(
                f"Packed: it needs one map-style dataset; got a {type(dataset).__name__}. Load one "
                "split, without streaming=True."
            )
        self.dataset, self.strategy, self.column = dataset, strategy, column
        self.length = integer("Packed", "length", length, 1, 2**24)
        kind = class_named("Dataset")
        self._from_arrow = type(dataset) is kind and dataset.format["type"] != "custom"
        self._plan()

    def _plan(self) -> None:
        self._source = (_ArrowTokens if self._from_arrow else _RowTokens)(self.dataset, self.column)
        lengths = torch.from_numpy(self._source.lengths)
        self._handle = ops._packing(lengths, self.length, self.strategy)
        self._size = self._handle.rows()
        #: The tokens in all rows.
        self.tokens = self._handle.tokens()

    def __getstate__(self) -> dict[str, Any]:
        # Arrow's chunks would pickle as their contents; the dataset pickles as its paths.
        return {key: item for key, item in vars(self).items() if key not in ("_handle", "_source")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._plan()

    def __len__(self) -> int:
        return self._size

    def _checked(self, row: int) -> int:
        row = integer("Packed", "a row", row, -(2**62))
        return row + self._size if -self._size <= row < 0 else row

    def segments(self, row: int) -> list[Segment]:
        """Which documents a row comes from, left to right."""
        return [Segment(*fields) for fields in self._handle.segments([self._checked(row)]).tolist()]

    def _rows(self, rows: Sequence[int]) -> dict[str, torch.Tensor]:
        rows = [self._checked(row) for row in rows]
        tokens, which, starts = self._source.locate(self._handle.segments(rows).numpy()[:, 0])
        columns = self._handle.fill(rows, tokens, torch.from_numpy(which), torch.from_numpy(starts))
        return dict(zip(_COLUMNS, columns, strict=True))

    def _samestep_batches(self) -> Callable[[Any, list[Any]], Any] | None:
        """Tells a prepared loader how to get whole batches, where no code of the caller's runs."""
        plain = self._from_arrow and keeps(self, Packed, "__getitem__", "__getitems__")
        return Packed._rows if plain else None

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        return {name: rows[0] for name, rows in self._rows([row]).items()}

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        if type(self).__getitem__ is not Packed.__getitem__:
            return [self[row] for row in rows]
        batch = self._rows(rows)
        return [{name: batch[name][i] for name in _COLUMNS} for i in range(len(rows))]
