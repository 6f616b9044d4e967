"""Notices a stream that gives each rank its own part, where only rank 0's part would be used."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.distributed import distributed_c10d

from samestep._base.nested import digest_text
from samestep._base.objects.walk import attributes_of
from samestep._base.patch import replaced
from samestep._distributed.group import Group

SPLIT = (
    "prepare: the stream gives each rank other rows, but with dispatch_batches only rank 0 reads "
    "it, so the other ranks' rows would never be used. Let the stream yield all rows on every "
    "rank, or pass check=False if rank 0's are all that you want."
)
_SIZES = {"WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"}


def _settings(stream: Any) -> str:
    """Returns a digest of the stream's attributes, without seeds, which split nothing."""
    own = {k: v for k, v in (attributes_of(stream) or {}).items() if "seed" not in k}
    with suppress(Exception):
        return digest_text({key: repr(v) if type(v) is range else v for key, v in own.items()})
    return ""


@contextmanager
def _questions_noted() -> Iterator[list[str]]:
    """Yields a list that gets an item if the block asks for the number of ranks."""
    asked: list[str] = []
    size_of, encode = distributed_c10d._get_group_size, os.environ.encodekey

    def group_size(*args: Any) -> int:
        asked.append("torch")
        return size_of(*args)

    def encode_name(name: str) -> Any:
        asked.extend({name} & _SIZES)
        return encode(name)

    # Every read of a variable passes its name through `encodekey`.
    variables_watched = replaced(os.environ, encodekey=encode_name)
    with replaced(distributed_c10d, _get_group_size=group_size), variables_watched:
        yield asked


def splits_itself(group: Group, stream: Any, first_rows: Callable[[], str]) -> bool:
    """Tells whether the ranks' streams start with different rows. Collective.

    A stream is often dispatched because only rank 0 can read it. So the others try only if there is
    a sign of a split: rank 0's stream asks for the number of ranks, or their attributes differ.
    `first_rows` returns a digest, or "" if there is no row.
    """
    settings, rows, asked = _settings(stream), "", list[str]()
    if group.rank == 0:
        with suppress(Exception), _questions_noted() as asked:
            rows = first_rows()
    signs = group.agree("prepare", {}, "", "asked" if asked else settings)
    if len(set(signs)) == 1:
        return False
    if group.rank > 0:
        with suppress(Exception):
            rows = first_rows()
    return len(set(group.agree("prepare", {}, "", rows)) - {""}) > 1
