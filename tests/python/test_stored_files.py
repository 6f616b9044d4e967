"""What users have stored with a release still opens, and goes on with the same samples.

Each folder of tests/data was written by the release that its name tells. A failure here is mended
in the library, never in those files. The tests of each format open the other ones.
"""

import dataclasses
import hashlib
import json
import pickle
import pickletools
import random
import re
import sys
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import samestep
from support import ROOT, Rows, flat, run

DATA = ROOT / "tests/data"
RELEASE = DATA / "release-0.1.0"


def stored(name):
    return json.loads((RELEASE / name).read_text())


#: Each pickle, and what its release got from it.
PICKLES = {
    f"{index.parent.name}/{name}.pickle": expected
    for index in sorted(DATA.glob("*/pickles.json"))
    for name, expected in json.loads(index.read_text()).items()
}


def lanes_loader():
    return samestep.prepare(DataLoader(Rows(13, 17, seed=1), 3), seed=7, lanes=2, device="cpu")


def rows_of(steps):
    return [batch.tolist() for step in steps for batch in step]


def behaviour(item):
    """What a pickled object gives its user, as JSON would hold it."""
    if isinstance(item, samestep.Finding):
        values = dataclasses.asdict(item)
        seen = {name: values[name] for name in ("op", "reason", "count", "advice")}
    elif isinstance(item, samestep.Segment):
        seen = item._asdict()
    elif isinstance(item, samestep.Packed):
        columns = ("input_ids", "labels", "position_ids", "segment_ids")
        seen = {name: [item[row][name].tolist() for row in range(len(item))] for name in columns}
        seen.update(segments=[item.segments(row) for row in range(len(item))], tokens=item.tokens)
    elif isinstance(item, samestep.Step):
        model, draws = torch.nn.Linear(1, 1, bias=False), []

        def loss_of(batch):
            draws.append(random.getrandbits(32))  # This shows the key that the batch runs under.
            return model(batch.float()[:, None]).mean()

        samestep.GradientReducer(model).backward(item, loss_of)
        seen = {"epoch": item.epoch, "position": item.position, "batches": rows_of([item])}
        seen.update(draws=draws, gradient=model.weight.grad.item())
    elif isinstance(item, samestep.PreparedLoader):
        seen = {"cursor": (item.epoch, item.position), "rest": flat(item), "next": flat(item)}
    elif isinstance(item, samestep.PackedCollator):
        seen = vars(item)
    else:
        seen = {"length": len(item), "this epoch": list(item), "next epoch": list(item)}
        batched = isinstance(item, samestep.TokenBudgetBatchSampler)
        if not isinstance(item, samestep.BatchSamplerShard):
            plain = DataLoader(range(10), **{"batch_sampler" if batched else "sampler": item})
            loader = samestep.prepare(plain, device="cpu")
            item.set_epoch(9)
            seen["prepared, in epoch 9"] = flat(loader)
    return json.loads(json.dumps({"class": type(item).__name__, **seen}))


@pytest.mark.parametrize("name", PICKLES)
def test_pickles_open_and_give_the_same_values(name):
    item = pickle.loads((DATA / name).read_bytes())
    assert type(item) is getattr(samestep, PICKLES[name]["class"])
    again = pickle.dumps(item)
    assert behaviour(item) == PICKLES[name]
    samestep.set_seed(0)
    assert behaviour(pickle.loads(again)) == PICKLES[name]
    # Private modules are free to move, so a new pickle must name none.
    texts = [text for _, text, _ in pickletools.genops(again) if isinstance(text, str)]
    assert [text for text in texts if text.startswith("samestep")] == ["samestep"]


def test_a_pickle_opens_in_a_program_that_has_not_imported_samestep(new_processes):
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).position)"
    assert run(sys.executable, "-c", code, DATA / "release-bc34601/loader.pickle").stdout == "4\n"


def resumed_lanes(global_batch_size):
    """The rest of the stored checkpoint's epoch, and all warnings about a batch size."""
    loader = lanes_loader()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samestep.load_checkpoint(RELEASE / "lanes.samestep", loader=loader)
        rows = rows_of(loader.steps(global_batch_size))
    # Another torch build or CPU rightly warns, so only warnings about batches count.
    return rows, [str(w.message) for w in caught if "batch" in str(w.message).lower()]


def test_a_checkpoint_with_lanes_continues_without_a_warning():
    rows, undisturbed = stored("lanes.json"), lanes_loader()
    assert resumed_lanes(6) == (rows["after"], [])
    undisturbed.set_epoch(1)
    assert rows_of(undisturbed.steps(6)) == rows["before"] + rows["after"]


def test_a_checkpoint_with_lanes_warns_of_another_global_batch():
    (warning,) = resumed_lanes(12)[1]
    assert "global batch" in warning


def test_stored_files_keep_their_bytes():
    lines = (DATA / "SHA256SUMS").read_text().splitlines()
    files = [file for file in DATA.rglob("*") if file.is_file() and file.parent != DATA]
    digests = {
        f"{hashlib.sha256(f.read_bytes()).hexdigest()}  {f.relative_to(DATA)}" for f in files
    }
    assert digests == set(lines)


def test_some_test_opens_each_file_of_version_1():
    tests = [*ROOT.glob("tests/python/*/test_*.py"), *ROOT.glob("tests/cpp/**/*_test.cpp")]
    sources = "".join(file.read_text() for file in tests)
    opened = set(re.findall(r'(?:FROZEN / "|"tests/data/v1/)([\w.-]+)"', sources))
    # test_formats.py continues from the state of each name in this file.
    states = json.loads((DATA / "v1/continuations.json").read_text())
    opened |= {f"state-{name}.json" for name in states}
    assert {entry.name for entry in (DATA / "v1").iterdir()} - opened == set()
