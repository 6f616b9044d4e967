"""Packed: C++ plans the rows and fills them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import Dataset, IterableDataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from samestep._base.checks import choice, from_either_end, integer, keeps
from samestep._data.text.documents import ArrowDocuments, RowDocuments
from samestep._data.text.token_files import TokenFiles
from samestep._foreign.datasets import is_plain_table
from samestep._native import PackingHandle, ops

_COLUMNS = ("input_ids", "labels", "position_ids", "segment_ids")
#: The columns in which tokenizers, TRL and Megatron mark with 0 what is not to be learned.
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


class NoCache(torch.Tensor):
    """A column of a batch that a transformers model takes for `use_cache=False`.

    With a cache, such a model does not look for documents in `position_ids`. This is a tensor, so
    that a loop can move and slice it like the other columns.
    """

    def __bool__(self) -> bool:
        return self.dim() == 0 and super().__bool__()


class Row(dict[str, torch.Tensor]):
    """A row of Packed. The default collate knows it by this class, and adds `use_cache`."""


def _without_cache(batch: dict[str, torch.Tensor], rows: int) -> dict[str, torch.Tensor]:
    column = torch.zeros(rows, dtype=torch.bool, device="cpu")
    return {**batch, "use_cache": column.as_subclass(NoCache)}


def _collate_rows(rows: Sequence[Row], *, collate_fn_map: Any) -> dict[str, torch.Tensor]:
    batch = collate(list(map(dict, rows)), collate_fn_map=collate_fn_map)
    return _without_cache(batch, len(rows))


default_collate_fn_map[Row] = _collate_rows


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


class Packed(Dataset[dict[str, torch.Tensor]]):
    """Documents of tokens, packed into a map-style dataset of rows of one length.

    Every token appears exactly once, unless `too_long` says otherwise. Empty documents are skipped,
    and no end-of-text token is added. A row is a dict of the kept columns and four more tensors:

    - `input_ids`: The tokens; padding is `pad_id`.
    - `labels`: The documents' own per-token `labels`, or else their tokens. They are unshifted, and
      -100 on padding, on each segment's first token, and where the documents' `completion_mask`,
      `assistant_masks` or `loss_mask` is 0. Documents with `labels` must keep a mask for that.
    - `position_ids`: From 0 in each segment, and in the padding.
    - `segment_ids`: From 1; 0 is padding.

    The default collate adds `use_cache`, which is false, so that transformers' decoders keep the
    documents apart by their `position_ids`. For any other model, collate with `PackedCollator`.

    Args:
        dataset: `TokenFiles`, a `datasets.Dataset`, or any sequence of token lists or of dicts that
            hold them. Only for the last is every document asked for here, to learn its length.
        length: The tokens in a row, from 1 to 2^24.
        strategy: "best_fit" splits only documents that are longer than a row. "concat" joins all
            documents and cuts the result into rows. "whole" never splits a document.
        column: The column that holds the tokens, where documents are dicts.
        keep: The names of further columns that have a value for each token. They become int64 or
            float32, with 0 as padding.
        pad_id: The token that fills the rest of a row.
        too_long: What "whole" does with a document that is longer than a row: "error" raises,
            "truncate" keeps its start, and "drop" leaves it out.

    Attributes:
        dataset: The documents, as given.
        length: The tokens in a row, padding included.
        strategy: "best_fit", "concat" or "whole".
        column: The column that holds the tokens.
        keep: The names of the kept columns.
        pad_id: The token that fills the rest of a row.
        too_long: "error", "truncate" or "drop".
        tokens: The number of tokens in all rows, without padding.

    Raises:
        TypeError: If `dataset` is not map-style, a document is not a list of integers, or another
            argument has the wrong type.
        ValueError: If a column is missing, holds null or lacks a value for a token, if `keep` names
            `attention_mask`, if there is no token at all, if a document is too long, or if an
            option is unknown or out of range.

    Example:
        >>> rows = samestep.Packed([[7, 8, 9], [5], [3, 4]], length=4)
        >>> [rows[i]["input_ids"].tolist() for i in range(len(rows))]
        [[7, 8, 9, 5], [3, 4, 0, 0]]
        >>> rows[0]["segment_ids"].tolist()
        [1, 1, 1, 2]
    """

    # These are the defaults for rows that were pickled without them.
    keep: tuple[str, ...] = ()
    pad_id = 0
    too_long = "error"

    def __init__(
        self,
        dataset: Any,
        length: int,
        *,
        strategy: Literal["best_fit", "concat", "whole"] = "best_fit",
        column: str = "input_ids",
        keep: Iterable[str] = (),
        pad_id: int = 0,
        too_long: Literal["error", "truncate", "drop"] = "error",
    ) -> None:
        choice("Packed", "strategy", strategy, ("best_fit", "concat", "whole"))
        choice("Packed", "too_long", too_long, ("error", "truncate", "drop"))
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexed or isinstance(dataset, (IterableDataset, Mapping)):
            raise TypeError(
                f"Packed: it needs one map-style dataset; got a {type(dataset).__name__}. "
                "Load one split, without streaming=True."
            )
        if pad_id is None:
            raise TypeError(
                "Packed: pad_id must be an integer; got None. If the tokenizer has no pad token, "
                "pass its eos_token_id."
            )
        self.dataset, self.column = dataset, column
        self.strategy, self.too_long = strategy, too_long
        self.length = integer("Packed", "length", length, 1, 2**24)
        self.pad_id = integer("Packed", "pad_id", pad_id, -(2**62))
        self.keep = tuple(dict.fromkeys(map(str, [keep] if isinstance(keep, str) else keep)))
        for name in self.keep:
            ops._check_kept(name)
        # Reading Arrow directly would bypass a subclass's methods or a transform of the caller's.
        self._from_arrow = is_plain_table(dataset)
        self._plan()

    def _plan(self) -> None:
        """Assigns the documents to rows. The plan is not pickled, so unpickling does this again."""
        options = self.length, self.strategy, self.too_long
        #: The loss masks that are read besides the kept columns.
        self._masks: list[str] = []
        self._source: ArrowDocuments | RowDocuments | None = None
        if keeps(self.dataset, TokenFiles, "__getitem__", "__len__") and not self.keep:
            self._handle: PackingHandle = self.dataset._handle.pack(*options)
        else:
            reader = ArrowDocuments if self._from_arrow else RowDocuments
            listed = reader.listed(self.dataset)
            tokens = [self.column, *listed.intersection(["labels"]) - {self.column}]
            if "labels" not in listed:
                self._masks = sorted(listed.intersection(LOSS_MASKS) - {*self.keep})
            self._source = reader(self.dataset, [*tokens, *self.keep, *self._masks], len(tokens))
            self._handle = ops._packing(torch.from_numpy(self._source.lengths), *options)
        self._size, self.tokens, self._fingerprint = self._handle.info()

    def _samestep_fingerprint(self) -> str:
        return self._fingerprint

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
        return from_either_end("Packed", "a row", row, self._size)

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
        """Returns the columns of these rows."""
        plain = all(type(row) is int and 0 <= row < self._size for row in rows)
        rows = list(rows if plain else map(self._checked, rows))
        tokens, labels, kept, names = None, [], [], (*self.keep, *self._masks)
        if self._source is not None:
            tokens, *others = self._source.fetch(self._handle.segments(rows).numpy())
            labels, kept = others[: len(others) - len(names)], others[len(others) - len(names) :]
        columns = self._handle.fill(rows, self.pad_id, tokens, labels[0] if labels else None, kept)
        batch = dict(zip((*_COLUMNS, *names), columns, strict=True))
        for name in batch.keys() & LOSS_MASKS:
            batch["labels"].masked_fill_(batch[name] == 0, -100)
        return {name: batch[name] for name in (*_COLUMNS, *self.keep)}

    def _batch(self, rows: Sequence[int]) -> dict[str, torch.Tensor]:
        """Returns what the default collate would make of these rows."""
        return _without_cache(self._rows(rows), len(rows))

    def _samestep_batches(self) -> Callable[[Any, list[Any]], Any] | None:
        """Gives a prepared loader a function that makes whole batches, or None.

        The loader then seeds no generator for the fetch, so this is safe only if fetching calls no
        code of the caller's, which might draw random numbers.
        """
        direct = self._from_arrow or self._source is None
        plain = direct and keeps(self, Packed, "__getitem__", "__getitems__")
        return Packed._batch if plain else None

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        return Row({name: rows[0] for name, rows in self._rows([row]).items()})

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        # A DataLoader prefers this method, which must not bypass a subclass's __getitem__.
        if type(self).__getitem__ is not Packed.__getitem__:
            return [self[row] for row in rows]
        batch = self._rows(rows)
        return [Row({name: column[i] for name, column in batch.items()}) for i in range(len(rows))]
