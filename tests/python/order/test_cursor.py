"""Resume and resize of indexed data."""

import json
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import reference
import samestep
from support import Noisy, each_rank, flat, interleaved, need, randperm, shuffled
from test_formats import known


class Real:
    """Loaders of all ranks, behind the methods of reference.Cursor."""

    def __init__(self, size, shuffle, drop_last, batch_size, ranks=1):
        plain = DataLoader(
            range(size), batch_size, shuffle=bool(shuffle), drop_last=bool(drop_last)
        )
        self.loaders = each_rank(partial(samestep.prepare, plain, seed=7, check=False), ranks)

    @property
    def state(self):
        assert len({json.dumps(loader.state_dict()) for loader in self.loaders}) == 1
        return json.dumps(self.loaders[-1].state_dict())

    @property
    def next(self):
        return self.loaders[0].epoch, self.loaders[0].position

    def load(self, state):
        for loader in self.loaders:
            loader.load_state_dict(json.loads(state))

    def set_epoch(self, epoch):
        try:
            for loader in self.loaders:
                loader.sampler.set_epoch(epoch)
        except ValueError:
            return False
        return True

    def take(self, most):
        return flat(interleaved(islice(loader, most) for loader in self.loaders))


def test_python_follows_the_histories_that_cpp_follows():
    for words, expected in known("history"):
        assert reference.play(partial(Real, *map(int, words[:3])), words[3:]) == expected


def test_random_histories_follow_the_model():
    hypothesis = need("hypothesis")
    some = hypothesis.strategies
    actions = some.tuples(some.sampled_from("ttsle"), some.integers(0, 9))

    @hypothesis.settings(derandomize=True, deadline=None, max_examples=300, database=None)
    @hypothesis.given(
        some.integers(1, 30),
        some.booleans(),
        some.booleans(),
        some.lists(actions, min_size=5, max_size=20),
    )
    def check(size, shuffle, drop_last, history):
        words = [f"e{n % 4}" if action == "e" else f"{action}{n + 1}" for action, n in history]
        real, model = (
            reference.play(
                lambda n, kind=kind: kind(size, shuffle, drop_last, 1 + n % 3, 1 + n % 4), words
            )
            for kind in (Real, reference.Cursor)
        )
        assert real == model

    check()


def resumed(source, *arguments, ranks=1, **options):
    loaders = each_rank(partial(shuffled, *arguments, **options), ranks)
    for loader in loaders:
        loader.load_state_dict(source.state_dict())
    return loaders


def test_a_state_at_an_epochs_end_starts_the_next():
    loader = shuffled(24)
    list(loader)
    assert loader.state_dict() == {
        "version": 1,
        "epoch": 0,
        "position": 24,
        "size": 24,
        "seed": "7",
        "order": "torch",
        "samples": shuffled(24).state_dict()["samples"],
    }
    assert flat(resumed(loader, 24)[0]) == randperm(24, 8)


@pytest.mark.parametrize(
    ("size", "batch_size", "before", "batches", "after"),
    [(64, 4, 2, 3, 2), (64, 2, 4, 3, 2), (64, 4, 2, 3, 4), (96, 1, 8, 6, 24), (50, 4, 3, 1, 4)],
)
def test_only_unseen_samples_follow_on_any_ranks(size, batch_size, before, batches, after):
    loader = shuffled(size, batch_size, num_processes=before, process_index=before - 1)
    loader.set_epoch(1)
    list(islice(loader, batches))
    loaders, step = resumed(loader, size, batch_size, ranks=after), batch_size * after
    for order, start in (
        (randperm(size, 8), batches * batch_size * before),
        (randperm(size, 9), 0),
    ):
        assert flat(interleaved(loaders)) == order[start:] + order[: (start - size) % step]


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_the_state_never_runs_ahead(workers):
    loader = shuffled(40, 2, workers, num_processes=2, process_index=1)
    for count, _ in enumerate(loader, 1):
        assert loader.state_dict()["position"] == 4 * count
    assert count == len(loader) == 10


def test_resume_reads_no_skipped_sample():
    dataset = Noisy(500_000)
    loader = shuffled(dataset, check=False)
    loader.load_state_dict({**loader.state_dict(), "position": 122_500 * 4})
    assert next(iter(loader))[0].tolist() == randperm(500_000, 7)[490_000:490_004]
    assert dataset.reads == 4


def test_augmentation_survives_a_resume_with_workers():
    loader = shuffled(Noisy(24))
    next(iter(loader))
    other = shuffled(Noisy(24), 4, 2, seed=None)
    other.load_state_dict(loader.state_dict())
    assert torch.equal(next(iter(other))[1], next(iter(loader))[1])


def test_set_epoch_keeps_a_loaded_position():
    loader = shuffled(24)
    loader.load_state_dict({**loader.state_dict(), "epoch": 2, "position": 8})
    loader.set_epoch(2)
    loader.sampler.set_epoch(2)
    with pytest.raises(ValueError, match="epoch 1 comes before the loaded state's epoch 2"):
        loader.set_epoch(1)
    assert flat(loader) == randperm(24, 9)[8:]


def test_short_passes_repeat_nothing():
    loader = shuffled(50, 2)
    assert flat(batch for _ in range(5) for batch in islice(loader, 5)) == randperm(50, 7)
    for epoch in (1, 2):
        assert flat(islice(loader, 25)) == randperm(50, 7 + epoch)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_pass_follows_a_cursor_that_moved_under_it(persistent):
    plain = DataLoader(range(24), 4, shuffle=True, num_workers=2, persistent_workers=persistent)
    loader = samestep.prepare(plain, seed=7)
    assert flat(b for batch in loader for b in (batch, next(iter(loader)))) == randperm(24, 7)


def test_evaluation_starts_again():
    loader = samestep.prepare(DataLoader(range(10), 4))
    assert flat(islice(loader, 1)) == [0, 1, 2, 3]
    assert next(iter(loader.steps(4))).position == 4
    assert flat(loader) == list(range(10))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_state_goes_through_files(tmp_path):
    import torch.distributed.checkpoint as dcp

    yaml, loader = need("yaml"), shuffled(24, seed=-3)
    next(iter(loader))
    state = loader.state_dict()
    torch.save(state, tmp_path / "state.pt")
    text = json.dumps(state, indent=1)
    for copy in (
        torch.load(tmp_path / "state.pt", weights_only=True),
        yaml.safe_load(yaml.safe_dump(state)),
        "\ufeff" + text.replace("\n", "\r\n"),
        text.encode("utf-16"),
        {
            **state,
            "seed": 2**64 - 3,
            "epoch": np.int32(0),
            "position": torch.tensor(4),
            "size": 24.0,
        },
        {**state, "seed": -3},
    ):
        samestep.set_seed(0)
        other = shuffled(24, seed=None)
        other.load_state_dict(copy)
        assert other.state_dict() == state
    # A state may have fewer fields than a new loader's, as an older one has, or more.
    older = {name: value for name, value in state.items() if name != "samples"}
    loader.seek(0, 20)
    later = next(loader.state_dict() for _ in loader)
    assert {"open", "changes"} <= later.keys()
    for number, (saved, expected) in enumerate([(state, state), (older, state), (later, later)]):
        dcp.save({"run": {"loader": saved}}, checkpoint_id=tmp_path / str(number))
        own = {"run": {"loader": (other := shuffled(24, seed=-3)).state_dict()}}
        dcp.load(own, checkpoint_id=tmp_path / str(number))
        other.load_state_dict(own["run"]["loader"])
        assert other.state_dict() == expected
    dcp.save({"loader": other}, checkpoint_id=tmp_path / "dcp")
    dcp.load({"loader": (other := shuffled(24, seed=-3))}, checkpoint_id=tmp_path / "dcp")
    assert other.state_dict() == later


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"size": 25}, "size is 25, and this loader's is 24"),
        ({"seed": "8"}, "seed is 8, and this loader's is 7"),
        ({"order": "stateless"}, "order is stateless, and this loader's is torch"),
        ({"version": 2}, "version 2.*Upgrade"),
        ({"position": 25}, "position.*24; got 25"),
        ({"epoch": -1}, "epoch.*got -1"),
        ({"epoch": 2**70}, "epoch must be a 64-bit"),
        ({"epoch": None}, "no field epoch"),
        ({"position": 1.5}, "position.*1.5"),
        ({"position": True}, "position.*True"),
        ({"seed": 1.8e19}, "seed"),
    ],
)
def test_a_bad_state_changes_nothing(change, words):
    loader = shuffled(24)
    next(iter(loader))
    before = loader.state_dict()
    with pytest.raises(ValueError, match=words):
        loader.load_state_dict({**before, "epoch": 3, **change})
    assert loader.state_dict() == before
