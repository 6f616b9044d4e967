"""Live runs: seeks, new weights and sources, a global batch that ramps, steps across epochs."""

import json
import random
from itertools import accumulate, islice

import pytest
import torch
from torch.utils.data import DataLoader

import reference
import samestep
from samestep._cli.main import main
from support import (
    ROOT,
    Noisy,
    Rows,
    each_check,
    each_rank,
    flat,
    on_ranks,
    randperm,
    rank,
    shuffled,
)

row = pytest.mark.row
STORED = ROOT / "tests/data/v3"
EPOCH = 23


def mixed(sizes, weights, initial=None, dataset=Noisy, **options):
    sampler = samestep.MixtureSampler(sizes, weights, EPOCH, initial_sizes=initial)
    return samestep.prepare(
        DataLoader(dataset(sum(sizes)), 2, sampler=sampler), seed=5, device="cpu", **options
    )


def of_all_ranks(passes):
    """The next step's epoch and position, and its indices and noise, slot by slot."""
    steps = [next(own) for own in passes]
    batches = [batch for step in steps for batch in step.batches]
    return (
        steps[0].epoch,
        steps[0].position,
        *(torch.cat(part) for part in zip(*batches, strict=True)),
    )


@row("a run that is steered: a seek, new weights or sources, another global batch")
@pytest.mark.parametrize("seed", range(25))
def test_random_histories_beside_a_plain_model(seed):
    rng = random.Random(seed)
    initial, first_weights = [rng.randint(1, 9), rng.randint(1, 30)], [rng.random(), rng.random()]
    sizes, batch, seen = list(initial), 4, []
    model = reference.LiveMixture(5, initial, first_weights)

    def restart(state):
        loaders = each_rank(
            lambda **own: mixed(sizes, first_weights, initial, **own), rng.randint(1, 4)
        )
        for loader in loaders if state else ():
            loader.load_state_dict(json.dumps(state))
        return loaders, [iter(loader.steps(4, across_epochs=True)) for loader in loaders]

    def index(source, sample):
        return [0, *accumulate(sizes)][source] + sample

    loaders, passes = restart(None)
    for _ in range(40):
        action = rng.choice(["step"] * 4 + ["weights", "grow", "seek", "batch", "resume"])
        if action == "grow":
            sizes = [size + rng.choice([0, 3]) for size in sizes] + [5] * rng.randrange(2)
        if action in ("grow", "resume"):
            loaders, passes = restart(loaders[0].state_dict())
        if action in ("grow", "weights"):
            weights = [rng.choice([0, 1, rng.random()]) for _ in sizes[1:]] + [0.1]
            model.change(sizes, weights)
            [loader.set_weights(weights) for loader in loaders]
        elif action == "seek":
            [model.draw() for _ in range(rng.randrange(30))]
            [loader.seek(*divmod(model.draws, EPOCH)) for loader in loaders]
        elif action == "batch":
            batch = rng.choice([2, 6, 50])
            [loader.set_global_batch(batch) for loader in loaders]
        elif action == "step":
            epoch, position, indices, drawn = of_all_ranks(passes)
            assert (epoch, position) == divmod(model.draws, EPOCH)
            samples = [model.draw() for _ in range(batch)]
            assert indices.tolist() == [index(*sample) for sample in samples]
            seen.append((epoch, position, samples, drawn))
    replay = restart(loaders[0].state_dict())[0][-1]
    for epoch, position, samples, drawn in seen:
        indices, again = replay.batch_at(epoch, position, len(samples))
        assert indices.tolist() == [index(*sample) for sample in samples] and again.equal(drawn)


def test_no_source_repeats_or_skips_however_often_the_weights_change():
    loader, rng = mixed([50, 7], [1, 1], dataset=range), random.Random(0)
    seen = []
    for step in islice(loader.steps(2, across_epochs=True), 300):
        seen += flat(step.batches)
        loader.set_weights([1, rng.uniform(0.02, 0.1)])
    for source in (range(50), range(50, 57)):
        own = [index for index in seen if index in source]
        rounds = [own[i : i + len(source)] for i in range(0, len(own), len(source))]
        assert len(rounds) > 2 and all(len(set(one)) == len(one) for one in rounds)


def test_a_sample_is_the_same_in_whichever_step_it_falls():
    plain, loader = shuffled(Noisy(7), 1), shuffled(Noisy(7), 3, workers=1)
    expected = torch.cat([batch[1] for _ in range(4) for batch in plain])
    steps = list(islice(loader.steps(6, across_epochs=True), 4))
    assert torch.cat([batch[1] for step in steps for batch in step.batches]).equal(expected[:24])
    assert [(step.epoch, step.position) for step in steps] == [(0, 0), (0, 6), (1, 5), (2, 4)]
    assert flat(batch[0] for batch in loader) == randperm(7, 10)[3:]
    assert len(loader.indices_at(2, 6)) == 3 and len(loader.indices_at(3, 6)) == 1


def test_a_rollback_forgets_later_changes_and_an_unsteered_state_stays_as_it_was():
    loader = mixed([10, 10], [1, 1], dataset=range)
    before, expected = loader.state_dict(), loader.indices_at(0, 0, EPOCH)
    next(iter(loader))
    loader.set_weights([0, 1])
    loader.set_weights([0, 1])
    assert (before["version"], loader.state_dict()["version"], len(loader.changes)) == (1, 3, 1)
    assert "changes" not in before and loader.indices_at(0, 0, EPOCH) != expected
    loader.load_state_dict(before)
    assert loader.changes == [] and flat(loader) == expected


def test_streams_seek_too():
    loader, resumed = (
        samestep.prepare(DataLoader(Rows(6, 6), 2), seed=0, device="cpu") for _ in "ab"
    )
    next(iter(loader))
    loader.seek(0, 4)
    resumed.load_state_dict(loader.state_dict())
    assert loader.state_dict()["version"] == 3
    assert flat(loader) == flat(resumed) == list(range(4, 12))


def test_a_ramp_survives_a_checkpoint_without_an_alarm(tmp_path):
    loader, resumed = shuffled(40, 2), shuffled(40, 2)
    next(iter(loader.steps(4)))
    loader.set_global_batch(8)
    samestep.save_checkpoint(tmp_path / "run", loader=loader)
    samestep.load_checkpoint(tmp_path / "run", loader=resumed)
    assert len(resumed.steps(4)) == 5
    assert [step.position for step in resumed.steps(4)] == [4, 12, 20, 28, 36]


class WithEpoch(Noisy):
    def set_epoch(self, epoch):
        pass


def test_bad_changes_are_refused_and_change_nothing():
    loader, stream = (
        mixed([4, 0], [1, 0]),
        samestep.prepare(DataLoader(Rows(4, 4)), lanes=2, device="cpu"),
    )
    before = loader.state_dict()
    for call, words in [
        (lambda: loader.seek(0, EPOCH + 1), "position must be from 0 to 23"),
        (lambda: loader.set_weights([1]), "2 sizes and 1 weights"),
        (lambda: loader.set_weights([1, 1]), "source 1 is empty"),
        (lambda: loader.set_weights([float("nan"), 0]), "finite"),
        (
            lambda: loader.set_global_batch(5),
            "multiple of batch_size; got 5 and 2. Set it to 4 or 6",
        ),
        (lambda: shuffled(4).set_weights([1]), "Give it a MixtureSampler"),
        (lambda: stream.seek(0, 2), "lanes can only go to the start"),
        (lambda: stream.set_global_batch(2), "with lanes"),
        (lambda: stream.steps(2, across_epochs=True), "one of samestep's orders"),
        (lambda: shuffled(WithEpoch(4)).steps(4, across_epochs=True), "set_epoch"),
        (lambda: mixed([3, 0], [1, 0], [4, 0]), "cannot shrink"),
        (lambda: mixed([5, 0], [1, 0]).load_state_dict({**before, "size": EPOCH}), "initial_sizes"),
        *[
            (
                lambda text=text: loader.load_state_dict({**before, "version": 3, "changes": text}),
                words,
            )
            for text, words in [
                ("mix 0,2 9,0 1,0", "cannot shrink"),
                ("mix 0,99 4,0 1,0", "position"),
                ("mix 0,4 4,0 1,0;mix 0,2 4,0 2,0", "out of sequence"),
                ("turn 0,0 1", "damaged"),
                ("batch 0,0 -1", "damaged"),
            ]
        ],
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert loader.state_dict() == before


def check_ranks_that_disagree():
    loader = mixed([10, 10], [1, 1])
    for call in (
        lambda: loader.set_weights([1, rank()]),
        lambda: loader.seek(0, rank()),
        lambda: loader.set_global_batch(2 + 2 * rank()),
        lambda: loader.seek(0, -rank()),
        lambda: loader.seek(0, 2) if rank() else loader.set_global_batch(2),
    ):
        with pytest.raises(ValueError, match=r"rank|got -1"):
            call()
    assert loader.changes == []


def check_a_steered_run_on_real_ranks():
    def seen(**options):
        loader, indices = mixed([10, 10], [1, 1], dataset=range, **options), []
        for number, step in enumerate(islice(loader.steps(4, across_epochs=True), 9)):
            indices += loader.gather_for_metrics(torch.cat(step.batches)).tolist()
            loader.set_weights([1, number]) if number < 6 else loader.set_global_batch(8)
        return indices

    assert (
        seen() == seen(dispatch_batches=True) == seen(group=torch.distributed.new_subgroups(1)[0])
    )


@row("ranks that steer a run differently")
@each_check({2: [check_ranks_that_disagree, check_a_steered_run_on_real_ranks]})
def test_on_ranks(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)


def test_a_stored_state_of_version_3_continues():
    stored = json.loads((STORED / "steered.json").read_text())
    loader = mixed([12, 9, 5], [2, 1], [8, 9], dataset=range)
    loader.load_state_dict(stored["state"])
    assert flat(next(iter(loader.steps(2, across_epochs=True))).batches) == stored["next"]
    assert loader.indices_at(0, 0, EPOCH) == stored["first epoch"]


def test_the_block_order_gives_its_known_answers():
    for case in json.loads((STORED / "block.json").read_text()):
        seed, epoch, start, size, *shape = case["arguments"]
        assert (
            reference.block(seed, epoch, range(start, start + 8), size, *shape) == case["indices"]
        )
        options = dict(zip(("block_size", "window_blocks"), shape, strict=False))
        sampler = samestep.SeedableRandomSampler(
            range(size), False, start + 8, data_seed=seed, order="block", **options
        )
        loader = samestep.prepare(DataLoader(range(size), sampler=sampler), device="cpu")
        assert loader.indices_at(epoch, start, 8) == case["indices"]


@pytest.mark.parametrize("size", [1, 5, 64, 1000, 1023])
def test_the_block_order_is_a_permutation_whose_windows_are_local(size):
    sampler = samestep.SeedableRandomSampler(
        range(size), data_seed=1, order="block", block_size=8, window_blocks=4
    )
    epochs = [list(sampler) for _ in range(2)]
    assert size < 6 or epochs[0] != epochs[1]
    for order in epochs:
        assert sorted(order) == list(range(size))
        for window in (set(order[i : i + 32]) for i in range(0, size, 32)):
            assert sum(index - 1 not in window for index in window) <= 5
    with pytest.raises(ValueError, match="digest"):
        shuffled(size, order="block", seed=1).load_state_dict(
            samestep.prepare(DataLoader(range(size), sampler=sampler)).state_dict()
        )


def test_inspect_shows_a_checkpoint_and_a_state(tmp_path, capsys):
    def shown(*arguments):
        assert main(["inspect", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    loader, model = mixed([10, 10], [1, 1]), torch.nn.Linear(2, 3)
    next(iter(loader.steps(4)))
    loader.set_weights([0.7, 0.3])
    samestep.save_checkpoint(
        tmp_path / "run", loader=loader, model=model, steps=7, best=0.25, note="\x1b[2J\nx"
    )
    text, facts = shown(tmp_path / "run"), json.loads(shown(tmp_path / "run", "--json"))
    digest = f"{torch.ops.samestep.digest(model.weight).item() % 2**64:016x}"
    for line in (
        "steps = 7",
        "best = 0.25",
        r"note = \x1b[2J\nx",
        "position 4: weights [0.7, 0.3]",
        f"{digest}  model/weight  float32[3, 2]",
    ):
        assert line in text
    assert facts["environment"]["torch"] == torch.__version__
    assert facts["loaders"]["loader"].items() >= {"order": "mixture", "global_batch": 4}.items()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "state").write_text(
            json.dumps(loader.state_dict(), indent=1), encoding, newline="\r\n"
        )
        assert loader.changes[0] in shown(tmp_path / "state")
    for stored in ROOT.glob("tests/data/*/*.samestep"):
        assert "environment:" in shown(stored)
    (tmp_path / "cut").write_bytes((tmp_path / "run").read_bytes()[:-9])
    for name, words in (
        ("cut", "damaged"),
        ("missing", "No such file"),
        (__file__, "no checkpoint"),
    ):
        with pytest.raises(SystemExit, match="2"):
            shown(tmp_path / name)
        assert words in capsys.readouterr().err
