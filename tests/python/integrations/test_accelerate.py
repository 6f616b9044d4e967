"""prepare(accelerator), with the real packages and real processes."""

import copy
import json
import os
import shutil
import sys
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep
from support import (
    ROOT,
    Rows,
    digest_of,
    each_check,
    gathered,
    launcher,
    loud,
    need,
    on_ranks,
    rank,
    refused,
    run,
    slowly,
    told,
    world,
)

row = pytest.mark.row
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)
PROGRAM = ROOT / "tests/python/programs/accelerate_scripts.py"
CASES = {
    "diffusion": {"implied": {}, "given": {"global_batch": 10, "precision": "bf16"}},
    "language": {"implied": {}, "given": {"global_batch": 10, "shuffle": False}},
}


def launch(ranks, folder, script, cases, status=0):
    words = [json.dumps({"name": name, "with": script, **case}) for name, case in cases.items()]
    imports = ["diffusers.training_utils"] * (script == "diffusion")
    start = [sys.executable] if ranks == 1 else launcher(ranks, "transformers.trainer", *imports)
    run(*start, PROGRAM, folder, *words, status=status, OMP_NUM_THREADS="1")
    return {name: torch.load(folder / name / "result.pt") for name in cases if status == 0}


@row("a framework's own loop")
@pytest.mark.parametrize("script", [slowly("diffusion"), "language"])
def test_the_same_weights_on_any_ranks_and_after_a_kill(script, tmp_path):
    need("accelerate"), need("transformers"), need("diffusers")
    cases = CASES[script]
    one, two = (launch(ranks, tmp_path / str(ranks), script, cases) for ranks in (1, 2))
    launch(2, tmp_path / "3", script, {"given-killed": {**cases["given"], "kill": 2}}, status=1)
    # This step is the last of an epoch.
    last = f"step_{4 if script == 'language' else 3}"
    shutil.copytree(tmp_path / "2/implied" / last, tmp_path / "3/implied-copied" / last)
    resumed = {"given-killed": cases["given"], "implied-copied": cases["implied"]}
    three = launch(3, tmp_path / "3", script, {**cases, **resumed})
    for name, (weights, logs) in [*two.items(), *three.items()]:
        expected = one[name.split("-")[0]]
        assert_equal(weights, expected[0], msg=name)
        assert name in resumed or sorted(logs) == sorted(expected[1]), name


def test_it_trains_what_the_stock_loop_trains(tmp_path):
    need("accelerate"), need("transformers")
    same = {"shuffle": False, "dropout": 0}
    cases = {
        "stock": {"stock": True},
        "ours": {},
        "given": {"global_batch": 12},
        "fewer": {"slots": 5},
    }
    found = launch(1, tmp_path, "language", {k: {**same, **case} for k, case in cases.items()})
    for name in ("ours", "given"):
        torch.testing.assert_close(found[name], found["stock"], rtol=1e-5, atol=1e-6)
    assert not torch.allclose(
        *(found[k][0]["lm_head.weight"] for k in ("fewer", "stock")), atol=1e-4
    )


class Setup:
    """A small model with batch normalization and dropout, on a fresh Accelerator."""

    def __init__(self, accumulation=1, stock=False, shuffle=True, size=22, **options):
        accelerate = need("accelerate")
        accelerate.state.GradientState._reset_state()
        self.accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=accumulation
        )
        if not stock:
            samestep.prepare(self.accelerator, **options)
        samestep.set_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
        self.rows = TensorDataset(torch.randn(size, 3), torch.arange(size))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        loaders = DataLoader(self.rows, 2, shuffle), DataLoader(self.rows, 3)
        self.model, self.optimizer, self.train, self.test = self.accelerator.prepare(
            model, optimizer, *loaders
        )

    def loss(self, batch):
        return (self.model(batch[0] + torch.randn(3)) - 1).square().mean()

    def step(self, loss):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def epochs(self, count=2):
        for _ in range(count):
            for batch in self.train:
                self.step(self.loss(batch))
        return digest_of(self.model)

    def evaluate(self):
        self.model.eval()
        seen = [self.accelerator.gather_for_metrics((self.model(x), i))[1] for x, i in self.test]
        self.model.train()
        return torch.cat(seen).tolist()


def by_reducer(shuffle=True, second=None):
    """What Setup(global_batch_size=10).epochs() must give, from a loop that is samestep's own."""
    own = Setup(stock=True)
    model = samestep.unwrap(own.accelerator.unwrap_model(own.model))
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    samestep.set_seed(0)
    with samestep.deterministic():
        loader = samestep.prepare(DataLoader(own.rows, 2, shuffle))
    reducer, own.model = samestep.GradientReducer(model), model
    for _ in range(2):
        for step in loader.steps(10):
            share = min(10, 22 - step.position) / 10
            reducer.backward(step, lambda batch, share=share: (own.loss(batch) * share, 1))
            optimizer.step()
    return digest_of(model)


def check_it_is_the_reducers_step_whatever_else_the_loop_does():
    for shuffle in (True, False):
        expected = by_reducer(shuffle)
        assert Setup(shuffle=shuffle, global_batch_size=10).epochs() == expected
        own = Setup(shuffle=shuffle, global_batch_size=10)
        # Looking at batches, and evaluating at any moment, change nothing.
        first, kept = next(iter(own.train)), iter(own.test)
        next(kept)
        assert torch.equal(first[1], next(iter(own.train))[1])
        for _ in range(2):
            for number, batch in enumerate(own.train):
                assert number % 2 or own.evaluate() == list(range(22))
                loss = own.loss(batch)
                real = own.accelerator.gather(batch[1])
                total = own.accelerator.reduce(batch[1].sum())
                assert total == real.sum() and len(set(real.tolist())) == len(real)
                own.step(loss)
                torch.rand(rank() + 1)
                assert own.evaluate() == list(range(22))
            assert len(list(islice(own.train, 2))) == 2
        assert digest_of(own.model) == expected


def check_rounds_and_len():
    for options, lengths in [({"accumulation": 3}, None), ({"global_batch_size": 10}, 3)]:
        own, syncs, seen = Setup(**options), [], []
        length = len(own.train)
        for batch in own.train:
            syncs.append(own.accelerator.sync_gradients)
            seen += own.accelerator.gather_for_metrics(batch[1]).tolist()
            own.step(own.loss(batch))
        assert sorted(seen) == list(range(22)) and gathered(syncs) == [syncs] * world()
        assert length == (lengths or len(syncs)) and syncs[-1]
        assert sum(syncs) == (lengths or -(-11 // (3 * world())))
        assert len(own.test) == len(list(own.test)) == -(-8 // world())


def check_two_loaders_meet_alike():
    own, pairs = Setup(global_batch_size=10), []
    others = own.accelerator.prepare(DataLoader(TensorDataset(torch.arange(40)), 2))
    for _ in range(2):
        for batch, (other,) in zip(own.train, others, strict=False):
            pairs += own.accelerator.gather(torch.stack([batch[1][:1], other[:1]], 1)).tolist()
            own.step(own.loss(batch))
    firsts = [own.train.indices_at(epoch, 2 * slot)[0] for epoch in (0, 1) for slot in range(10)]
    expected = [[first, 2 * (number % 10)] for number, first in enumerate(firsts)]
    assert all(pair in pairs for pair in expected)
    own = Setup(global_batch_size=10)
    others = own.accelerator.prepare(DataLoader(TensorDataset(torch.arange(14)), 2))
    endless = chain.from_iterable(repeat(others))
    with refused("takes batches from two loaders"):
        for batch in own.train:
            own.step(own.loss(batch) + next(endless)[0].sum())


def check_a_pass_without_training_keeps_what_it_writes():
    own = Setup(accumulation=2)
    own.epochs(1)
    torch.optim.swa_utils.update_bn(own.train, own.model)
    assert sum(gathered(own.model[1].num_batches_tracked)) == 11
    assert own.train.epoch == 1


def check_a_resume_is_verified():
    folder = Path(os.environ["FOLDER"])
    own = Setup(global_batch_size=10)
    for number, batch in enumerate(own.train):
        own.step(own.loss(batch))
        # That is inside the second step, whose start the save must hold.
        if number == -(-5 // world()) and rank() == 0:
            own.accelerator.save_state(folder)
    expected = own.epochs(3)
    own.accelerator.wait_for_everyone()
    own = Setup(global_batch_size=10)
    own.accelerator.load_state(folder)
    with told() as messages:
        next(iter(own.train))
        assert own.train.position == 10 and own.epochs(4) == expected
    assert rank() > 0 or any("verified" in message for message in messages), messages
    own = Setup(global_batch_size=10)
    own.accelerator.load_state(folder)
    with refused("has passed over batches"):
        for number, batch in enumerate(own.train):
            if number >= -(-5 // world()):
                own.step(own.loss(batch))
    own = Setup(global_batch_size=12)
    own.accelerator.load_state(folder)
    with loud("global batch"):
        own.epochs(1)
    own = Setup(global_batch_size=10)
    own.accelerator.register_load_state_pre_hook(lambda models, _: models.clear())
    with refused("not as they were"):
        own.accelerator.load_state(folder)


def check_loops_that_are_refused():
    def loop(body, **options):
        own = Setup(**{"global_batch_size": 10, **options})
        for number, batch in enumerate(own.train):
            body(own, batch, number)

    def twice(own, batch, number):
        own.accelerator.backward(own.loss(batch))
        own.accelerator.backward(own.loss(batch))

    def plain_backward(own, batch, number):
        own.loss(batch).backward()
        own.optimizer.step()

    def counted_by_hand(own, batch, number):
        own.accelerator.backward(own.loss(batch))
        if number == 0:
            own.optimizer.step()

    def shares_features(own, batch, number):
        torch.distributed.all_reduce(mean := batch[0].mean(0))
        own.step(own.loss([batch[0] - mean]))

    for body, options, words in [
        (twice, {}, "one loss for each batch"),
        (plain_backward, {}, "did not come from accelerator.backward"),
        (plain_backward, {"shuffle": False}, "did not come from accelerator.backward"),
        (counted_by_hand, {}, "not after its last micro-batch"),
        (counted_by_hand, {"global_batch_size": 2 * world()}, "several steps by hand"),
        (shares_features, {}, "has communicated"),
        (shares_features, {"global_batch_size": 9}, "multiple of the loader's batch size; got 9"),
    ]:
        with refused(words):
            loop(body, **options)
    own = Setup(global_batch_size=10)
    with loud("does not use accelerator.accumulate"):
        for batch in own.train:
            own.accelerator.backward(own.loss(batch))
            break
        own.accelerator.wait_for_everyone()


CHECKS = [
    check_it_is_the_reducers_step_whatever_else_the_loop_does,
    check_rounds_and_len,
    check_two_loaders_meet_alike,
    check_a_pass_without_training_keeps_what_it_writes,
    check_a_resume_is_verified,
    check_loops_that_are_refused,
]


@row("an accelerate loop that cannot be followed")
@each_check({2: CHECKS, 3: CHECKS[:2]}, backends=["gloo"])
def test_on_several_ranks(ranks, check, tmp_path):
    need("accelerate")
    on_ranks(ranks, check, tmp_path)


@pytest.fixture
def accelerate():
    yield need("accelerate")
    need("accelerate.state").AcceleratorState._reset_state(True)
    need("accelerate.state").GradientState._reset_state()


@pytest.mark.parametrize("zeroes_first", [False, True])
def test_gradients_that_are_added_up_by_hand_are_those_of_the_stock_loop(accelerate, zeroes_first):
    def weights(stock):
        own = Setup(stock=stock, shuffle=False)
        own.model[2].p = 0
        for number, (inputs, _) in enumerate(own.train):
            if zeroes_first and number % 3 == 0:
                own.optimizer.zero_grad()
            # One batch is passed over.
            if number != 4:
                own.accelerator.backward(own.model(inputs).square().mean() / 3)
            if number % 3 == 2:
                own.evaluate()
                own.optimizer.step()
                zeroes_first or own.optimizer.zero_grad()
        return own.model.state_dict()

    torch.testing.assert_close(weights(False), weights(True))


def test_skip_first_batches_counts_from_the_start_of_the_epoch(accelerate, tmp_path):
    def rest(own, count):
        seen = []
        for batch in own.accelerator.skip_first_batches(own.train, count):
            seen += batch[1].tolist()
            own.step(own.loss(batch))
        return seen

    own = Setup(2, shuffle=False)
    for number, batch in enumerate(own.train):
        own.step(own.loss(batch))
        own.accelerator.save_state(tmp_path / str(number + 1))
    assert rest(Setup(2, shuffle=False), 4) == list(range(8, 22))
    for saved, count, first in [(4, 4, 8), (4, 0, 8), (4, 6, 12), (11, 11, 22), (11, 0, 0)]:
        (own := Setup(2, shuffle=False)).accelerator.load_state(tmp_path / str(saved))
        assert rest(own, count) == list(range(first, 22))
        assert len(rest(own, 0)) == 22


def test_a_scheduler_on_other_ranks_is_rescaled_or_refused(accelerate, tmp_path):
    def with_schedule(length):
        own = Setup(2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(own.optimizer.optimizer, length)
        return own, own.accelerator.prepare(schedule)

    # This is what 2 ranks leave after 3 of 10 steps.
    own, schedule = with_schedule(20)
    own.epochs(1)
    for _ in range(6):
        schedule.step()
    own.accelerator.save_state(tmp_path)
    file, rate = tmp_path / "samestep.json", schedule.get_last_lr()
    file.write_text(json.dumps({**json.loads(file.read_text()), "ranks": 2}))
    own, schedule = with_schedule(10)
    own.accelerator.load_state(tmp_path)
    assert (schedule.scheduler.last_epoch, schedule.scheduler.T_max) == (3, 10)
    assert schedule.get_last_lr() == pytest.approx(rate)
    with refused("steps a prepared scheduler once for each"):
        with_schedule(20)[0].accelerator.load_state(tmp_path)


def test_folders_that_lack_our_file(accelerate, tmp_path):
    (own := Setup(stock=True)).accelerator.save_state(tmp_path / "stock")
    with loud("saved without samestep"):
        Setup().accelerator.load_state(tmp_path / "stock")
    # A loader that samestep had prepared has its state in a file of accelerate's.
    own.accelerator._dataloaders.clear()
    loader = own.accelerator.prepare(samestep.prepare(DataLoader(own.rows, 2, True), seed=5))
    list(islice(loader, 3))
    own.accelerator.save_state(tmp_path / "loader")
    (own := Setup()).accelerator.load_state(tmp_path / "loader")
    assert torch.equal(next(iter(own.train))[1], next(iter(loader))[1])
    for damaged in "{", '{"version": "1"}', '{"version": 1.0}':
        (tmp_path / "loader/samestep.json").write_text(damaged)
        with refused("samestep.json is damaged"):
            own.accelerator.load_state(tmp_path / "loader")


def test_a_stored_file_of_version_1_goes_on_with_its_samples(accelerate, tmp_path):
    saved = json.loads((ROOT / "tests/data/accelerate-1/samestep.json").read_text())
    # This is what the run that saved it did. A loss of 0 leaves the parameters as they were.
    own = Setup(seed=5)
    for batch in islice(own.train, 3):
        own.step(own.loss(batch) * 0)
    own.accelerator.save_state(tmp_path)
    # The build of torch may be another, which would only give a warning.
    platform = json.loads((tmp_path / "samestep.json").read_text())["platform"]
    (tmp_path / "samestep.json").write_text(json.dumps({**saved, "platform": platform}))
    (own := Setup()).accelerator.load_state(tmp_path)
    rest = [5, 15, 20, 8, 17, 2, 1, 21, 11, 10, 19, 7, 4, 14, 18, 16]
    assert torch.cat([ids for _, ids in own.train]).tolist() == rest


def test_a_stream_trains_and_resumes(accelerate, tmp_path):
    def seen(start):
        own, found = Setup(2), []
        stream = own.accelerator.prepare(DataLoader(Rows(9, 8), 2, drop_last=True))
        if start:
            own.accelerator.load_state(tmp_path)
        for batch in stream:
            found += batch.tolist()
            own.step(own.loss([batch[:, None].float()]))
            if len(found) == 8 and not start:
                own.accelerator.save_state(tmp_path)
        return found, digest_of(own.model)

    whole, resumed = seen(False), seen(True)
    assert (whole[0], resumed) == (list(range(16)), (whole[0][8:], whole[1]))


def test_an_accelerator_is_refused_at_once(accelerate):
    make = partial(accelerate.Accelerator, cpu=True)
    with refused("prepared objects already"):
        samestep.prepare(Setup(stock=True).accelerator)
    with refused("split_batches"):
        samestep.prepare(
            make(dataloader_config=accelerate.DataLoaderConfiguration(split_batches=True))
        )
    with pytest.raises(TypeError, match="comes alone"):
        samestep.prepare(make(), nn.Linear(1, 1))
    (accelerator := make()).state.distributed_type = accelerate.DistributedType.DEEPSPEED
    with refused("DEEPSPEED"):
        samestep.prepare(accelerator)
