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
    """A piece of one document in a row of `Packed`.

    Attributes:
        document: The document's index in the dataset.
        offset: The index of the piece's first token in that document.
        length: The number of tokens in the piece.

    Example:
        >>> samestep.Packed([[1, 2, 3, 4, 5, 6]], length=4, strategy="concat").segments(1)
        [Segment(document=0, offset=4, length=2)]
    """

    document: int
    offset: int
    length: int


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


class _ArrowTokens:
    """The tokens of a `datasets.Dataset`, read straight from its Arrow column.

    Lengths come from the column's offsets, and tokens from its mapped memory, so that no document
    has to be turned into Python objects.
    """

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
        # select(), shuffle() and filter() leave the table as it is, and list its rows in
        # `_indices`.
        if dataset._indices is not None:
            kept = dataset._indices.column(0).to_numpy()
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
            values = values.fill_null(0) if values.null_count else values
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                self._tokens[chunk] = torch.from_numpy(values.to_numpy())
        return self._tokens[chunk]

    def locate(self, documents: Any) -> tuple[list[torch.Tensor], Any, Any]:
        """Returns flat tensors, and for each document which one holds it and where it starts."""
        chunks, which = np.unique(self._which[documents], return_inverse=True)
        return [self._tokens_of(chunk) for chunk in chunks.tolist()], which, self._starts[documents]


class _RowTokens:
    """The tokens of any other dataset, whose rows are token lists or dicts that hold them.

    It reads every row once at the start, since only that tells their lengths.
    """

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
    """Documents of tokens, packed into a map-style dataset of rows of one length.

    Every token appears exactly once, and empty documents are skipped. No end-of-text token is
    added. A row is a dict of four tensors:

        input_ids: The tokens; padding is 0.
        labels: The same, unshifted; -100 on padding and on each segment's first token.
        position_ids: From 0 in each segment, and in the padding.
        segment_ids: From 1; 0 is padding.

    Args:
        dataset: A `datasets.Dataset`, or any sequence of token lists or of dicts that hold them.
            The lengths come from Arrow's offsets where possible; otherwise every document is read
            once here.
        length: The tokens in a row, from 1 to 2^24.
        strategy: "best_fit" splits only documents that are longer than a row. "concat" joins all
            documents and cuts the result into rows.
        column: The column that holds the tokens, where documents are dicts.

    Attributes:
        dataset: The documents, as given.
        length: The tokens in a row, padding included.
        strategy: "best_fit" or "concat".
        column: The column that holds the tokens.
        tokens: The number of tokens in all rows, without padding.

    Raises:
        TypeError: If `dataset` is not map-style, or a document is not a list of integers.
        ValueError: If the column is missing, a document is or holds null, there is no token at all,
            `length` is out of range or `strategy` is unknown.

    Example:
        >>> rows = samestep.Packed([[7, 8, 9], [5], [3, 4]], length=4)
        >>> [rows[i]["input_ids"].tolist() for i in range(len(rows))]
        [[7, 8, 9, 5], [3, 4, 0, 0]]
        >>> rows[0]["segment_ids"].tolist()
        [1, 1, 1, 2]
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
                f"Packed: it needs one map-style dataset; got a {type(dataset).__name__}. "
                "Load one split, without streaming=True."
            )
        self.dataset, self.strategy, self.column = dataset, strategy, column
        self.length = integer("Packed", "length", length, 1, 2**24)
        kind = class_named("Dataset")
        # Reading Arrow directly would bypass a subclass's methods or a transform of the caller's.
        self._from_arrow = type(dataset) is kind and dataset.format["type"] != "custom"
        self._plan()

    def _plan(self) -> None:
        """Assigns the documents to rows. The plan is not pickled, so unpickling does this again."""
        self._source = (_ArrowTokens if self._from_arrow else _RowTokens)(self.dataset, self.column)
        lengths = torch.from_numpy(self._source.lengths)
        self._handle = ops._packing(lengths, self.length, self.strategy)
        self._size = self._handle.rows()
        #: The tokens in all rows.
        self.tokens = self._handle.tokens()

    def __getstate__(self) -> dict[str, Any]:
        # Leave out the plan, which lives in C++, and the source, whose Arrow chunks would pickle as
        # their whole contents. A memory-mapped dataset pickles as just its paths.
        return {key: item for key, item in vars(self).items() if key not in ("_handle", "_source")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._plan()

    def __len__(self) -> int:
        return self._size

    def _checked(self, row: int) -> int:
        """Resolves a negative index. One that is out of range is left for C++ to refuse."""
        row = integer("Packed", "a row", row, -(2**62))
        return row + self._size if -self._size <= row < 0 else row

    def segments(self, row: int) -> list[Segment]:
        """Tells which documents a row comes from.

        Args:
            row: The row's index. A negative one counts from the end.

        Returns:
            The row's segments, from left to right. Padding has none.

        Raises:
            IndexError: If there is no such row.
            TypeError: If `row` is not an integer.

        Example:
            >>> samestep.Packed([[7, 8, 9], [5]], length=4).segments(0)
            [Segment(document=0, offset=0, length=3), Segment(document=1, offset=0, length=1)]
        """
        return [Segment(*fields) for fields in self._handle.segments([self._checked(row)]).tolist()]

    def _rows(self, rows: Sequence[int]) -> dict[str, torch.Tensor]:
        """Returns these rows as one batch, equal to what the default collate would make of them."""
        rows = [self._checked(row) for row in rows]
        tokens, which, starts = self._source.locate(self._handle.segments(rows).numpy()[:, 0])
        columns = self._handle.fill(rows, tokens, torch.from_numpy(which), torch.from_numpy(starts))
        return dict(zip(_COLUMNS, columns, strict=True))

    def _samestep_batches(self) -> Callable[[Any, list[Any]], Any] | None:
        """Gives a prepared loader a function that makes whole batches, or None.

        The loader then seeds no generator for the fetch, so this is safe only if fetching calls no
        code of the caller's, which might draw random numbers.
        """
        plain = self._from_arrow and keeps(self, Packed, "__getitem__", "__getitems__")
        return Packed._rows if plain else None

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        return {name: rows[0] for name, rows in self._rows([row]).items()}

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        # A DataLoader prefers this method, which must not bypass a subclass's __getitem__.
        if type(self).__getitem__ is not Packed.__getitem__:
            return [self[row] for row in rows]
        batch = self._rows(rows)
        return [{name: batch[name][i] for name in _COLUMNS} for i in range(len(rows))]
