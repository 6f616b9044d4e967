"""Finds the token files in a dataset, so that a state can notice other ones."""

from typing import Any

from torch.utils.data import ConcatDataset


def fingerprint_of(dataset: Any, depth: int = 8) -> str:
    """Returns a word for each source of token files, in the dataset's sequence.

    It looks into a ConcatDataset, and into any wrapper with a `dataset`, as a Subset is. `depth`
    stops a cycle.
    """
    if hasattr(type(dataset), "_samestep_fingerprint") and dataset._samestep_fingerprint():
        return str(dataset._samestep_fingerprint())
    inside = (
        dataset.datasets
        if isinstance(dataset, ConcatDataset)
        else [getattr(dataset, "__dict__", {}).get("dataset")]
    )
    found = (fingerprint_of(part, depth - 1) for part in inside if depth and part is not None)
    return " ".join(filter(None, found))
