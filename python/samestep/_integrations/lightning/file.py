"""Reads samestep's marks in one of Lightning's checkpoints, and runs no code from it."""

import pickletools
import zipfile
from pathlib import Path

#: The keys under which the checkpoint names its file of shards, and has the id of its journal.
SHARDS_KEY, JOURNAL_KEY = "samestep_shards", "samestep_journal"


def marks_in(path: Path) -> dict[str, str]:
    """Returns the values of those keys. A file that `torch.save` has not written has none.

    The checkpoint may hold objects of the program's own classes, which must not be loaded. So this
    only goes through the pickle's strings, in which a value follows its key.
    """
    if not zipfile.is_zipfile(path):
        return {}
    marks: dict[str, str] = {}
    last = ""
    try:
        with zipfile.ZipFile(path) as archive:
            for name in (name for name in archive.namelist() if name.endswith("/data.pkl")):
                with archive.open(name) as file:
                    for text in (a for _, a, _ in pickletools.genops(file) if isinstance(a, str)):
                        if last in (SHARDS_KEY, JOURNAL_KEY):
                            marks[last] = text
                        last = text
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is damaged: {error}") from None
    return marks


def shard_file(path: Path, name: str) -> Path:
    """Returns where the checkpoint's file of shards is, or should be.

    A save puts it beside the file that `path` leads to. But a store of files, such as the Hugging
    Face cache, keeps it beside the link.
    """
    places = [Path(f"{beside}.shards", Path(name).name) for beside in (path, path.resolve())]
    return next((place for place in places if place.exists()), places[-1])
