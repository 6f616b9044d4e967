"""TokenFiles: C++ maps the files and reads them."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from samestep._base.checks import from_either_end, integer, os_errors, path_of
from samestep._native import ops

_WHO = "TokenFiles"


def _dtype_name(dtype: Any) -> str:
    if dtype is None or isinstance(dtype, torch.dtype):
        return str(dtype or "").removeprefix("torch.")
    try:
        # A dtype of the other byte order prints as ">u2", which C++ refuses.
        return str(np.dtype(dtype))
    except TypeError:
        raise TypeError(
            f"{_WHO}: dtype must be NumPy's or torch's; got {dtype!r:.80}. Pass 'uint16', say."
        ) from None


class TokenFiles(Dataset[torch.Tensor]):
    """Memory-mapped files of tokens, as one dataset of documents. Give it to `Packed`.

    A document is an int64 tensor. Opening takes no time or memory in proportion to the files' size,
    and a pickle holds only their paths. A loader's state notices if they have changed. A file must
    not change while it is open.

    Args:
        paths: A path, or several in the sequence in which their documents are numbered. A file's
            content tells its kind. A Megatron pair is named by its prefix, by either file or by
            both, and has the documents of its index. A file with NumPy's header is one document
            or, with two dimensions, one for each row. A shard of llm.c or modded-nanogpt is one
            document, and so is a file without a header, which is a raw array.
        dtype: The integer type of raw files, such as "uint16". Other files must then have it too.
        separator: A token that ends a document, and stays its last. It is for files that would be
            one document. All their tokens are then read once, when they are opened.

    Attributes:
        paths: The paths, made absolute.
        tokens: The number of tokens in all files.

    Raises:
        OSError: If a file cannot be read.
        ValueError: If there is no path, a raw file lacks its dtype, a header is wrong, or a file
            is plainly something else, such as an archive or a Git LFS pointer. Indexing raises it
            for a wrong entry of a Megatron index. It names the file and the field.
        TypeError: If `paths` holds no paths or is a set, or `dtype` is no dtype.

    Example:
        >>> torch.tensor([7, 8, 9], dtype=torch.uint16).numpy().tofile("tokens.raw")
        >>> files = samestep.TokenFiles("tokens.raw", dtype="uint16")
        >>> len(files), files.tokens, files[0].tolist()
        (1, 3, [7, 8, 9])
    """

    #: The default, for files that were pickled without it.
    _separator: int | None = None

    def __init__(self, paths: Any, dtype: Any = None, *, separator: int | None = None) -> None:
        if separator is not None:
            self._separator = integer(_WHO, "separator", separator, -(2**62))
        if isinstance(paths, (set, frozenset)):
            raise TypeError(f"{_WHO}: a set of paths has another order in each run. Sort it.")
        several = isinstance(paths, Iterable) and not isinstance(paths, (str, bytes))
        names = [os.fsdecode(path_of(_WHO, path)) for path in (paths if several else [paths])]
        self.paths, self._dtype = [Path(name).absolute() for name in names], _dtype_name(dtype)
        self._open()

    def _open(self) -> None:
        paths = list(map(os.fsencode, self.paths))
        with os_errors():
            self._handle = ops._token_files(paths, self._dtype, self._separator)
        self._size, self.tokens, self._fingerprint = self._handle.info()

    def __getstate__(self) -> dict[str, Any]:
        return {key: item for key, item in vars(self).items() if key != "_handle"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()
        if self._fingerprint != state["_fingerprint"]:
            raise ValueError(
                f"{_WHO}: the files have changed since they were opened. Open them anew."
            )

    def _samestep_fingerprint(self) -> str:
        return self._fingerprint

    def __len__(self) -> int:
        return self._size

    def _checked(self, document: int) -> int:
        return from_either_end(_WHO, "a document", document, self._size)

    def __getitem__(self, document: int) -> torch.Tensor:
        return self._handle.read(self._checked(document), 0, None)

    def locate(self, document: int) -> tuple[Path, int]:
        """Tells where a document is.

        Args:
            document: Its index, as in a `Segment`. A negative one counts from the end.

        Returns:
            Its file, from `paths`, and its number in that file.

        Raises:
            IndexError: If there is no such document.
            TypeError: If `document` is not an integer.

        Example:
            >>> torch.tensor([7, 8, 9], dtype=torch.uint16).numpy().tofile("tokens.raw")
            >>> path, number = samestep.TokenFiles("tokens.raw", "uint16").locate(0)
            >>> path.name, number
            ('tokens.raw', 0)
        """
        file, number = self._handle.locate(self._checked(document))
        return self.paths[file], number


def fingerprint_of(dataset: Any, depth: int = 8) -> str:
    """Returns a word for each source of token files in a dataset, by which a state knows them.

    It looks into a ConcatDataset, and into any wrapper with a `dataset`, as a Subset is. `depth`
    stops a cycle.
    """
    if hasattr(type(dataset), "_samestep_fingerprint") and dataset._samestep_fingerprint():
        return str(dataset._samestep_fingerprint())
    wrapped = getattr(dataset, "__dict__", {}).get("dataset")
    inside = dataset.datasets if isinstance(dataset, ConcatDataset) else [wrapped]
    found = (fingerprint_of(part, depth - 1) for part in inside if depth and part is not None)
    return " ".join(filter(None, found))
