"""Training is right under default settings, or it stops on every rank."""

import copy
import os
import queue
import threading
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import samestep
from support import (
    Noisy,
    Rows,
    digest_of,
    each_check,
    gathered,
    loud,
    on_ranks,
    rank,
    shuffled,
    world,
)
from test_distributed import own_group
from test_training import one_step

row = pytest.mark.row


def plain_loss(model, batch):
    return model(batch[1].float()).square().mean()


def train(make, group=None, steps=4, loss=plain_loss, before=None, path=None, **options):
    """Steps of three micro-batches. `before` is called with the model and each step."""
    samestep.set_seed(0)
    model, loader = make(), shuffled(Noisy(48), 2, group=group)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    objects = {"model": model, "optimizer": optimizer, "loader": loader}
    reducer = samestep.GradientReducer(model, group, **options)
    if path and path.exists():
        samestep.load_checkpoint(path, **objects)
    for step in loader.steps(6):
        if before:
            before(model, step)
        reducer.backward(step, partial(loss, model))
        optimizer.step()
        if loader.position == 6 * steps:
            break
    if path:
        samestep.save_checkpoint(path, **objects)
    return model


def switches():
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warns, torch.get_num_threads()


@pytest.fixture
def two_threads():
    before = switches()
    torch.set_num_threads(2)
    yield
    torch.use_deterministic_algorithms(before[0], warn_only=before[1])
    torch.set_num_threads(before[2])


@row("a program without a guard, or with a launcher's thread count")
@pytest.mark.parametrize("own", [(False, False), (True, False), (True, True)])
def test_a_guard_is_on_from_the_first_backward_to_the_end_of_the_pass(two_threads, own):
    torch.use_deterministic_algorithms(own[0], warn_only=own[1])
    model, seen = nn.Linear(4, 1), []
    reducer = samestep.GradientReducer(model)
    for step in shuffled(Noisy(8), 4).steps(4):
        seen.append(switches())
        reducer.backward(step, lambda b: seen.append(switches()) or plain_loss(model, b))
        seen.append(switches())
    assert seen == [(*own, 2), *[(True, False, 2)] * 5] and switches() == (*own, 2)
    for step in shuffled(Noisy(8), 4).steps(4):
        reducer.backward(step, partial(plain_loss, model))
        break
    assert switches() == (*own, 2)
    with samestep.deterministic(threads=3):
        reducer.backward(step, lambda b: seen.append(switches()) or plain_loss(model, b))
    assert seen[-1] == (True, False, 3)


def test_the_thread_count_does_not_reach_the_weights(two_threads):
    def weights(threads, reduces):
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        x = torch.randn(64, 3, 16, 16)
        model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Flatten(), nn.LayerNorm(3136))
        loss = lambda x: model(x).sin().mean()  # noqa: E731
        samestep.GradientReducer(model).backward(one_step(x, 64), loss) if reduces else loss(
            x
        ).backward()
        return [parameter.grad.numpy().tobytes() for parameter in model.parameters()]

    assert weights(1, False) != weights(2, False), "this model must be one that threads change"
    assert weights(1, True) == weights(2, True)


class Router(nn.Linear):
    """Counts what it has seen, in place and by binding the name anew."""

    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("load", torch.zeros(2, dtype=torch.long))
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.load += torch.bincount((x[:, 0] > 0.5).long(), minlength=2)
        self.level = 0.5 * self.level + x.mean()
        return super().forward(x)


class Queue(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("keys", torch.zeros(32, 4))
        self.register_buffer("at", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.keys[int(self.at) : int(self.at) + 2] = x
        self.at += 2
        return super().forward(x)


class Harmless(nn.Linear):
    """A cache that is overwritten, a write that is equal in all micro-batches, and statistics."""

    def __init__(self):
        super().__init__(4, 4)
        self.norm = nn.Sequential(nn.BatchNorm1d(4), nn.utils.spectral_norm(nn.Linear(4, 4)))
        for name in "last", "calls", "mean", "variance", "smooth", "spread":
            self.register_buffer(name, torch.ones(4))

    def forward(self, x):
        self.last.copy_(x[0])
        self.calls += 1
        self.smooth.lerp_(x[0], 0.1)
        self.spread = 0.9 * self.spread + 0.1 * x.var(0)
        return F.batch_norm(self.norm(super().forward(x)), self.mean, self.variance, training=True)


class Centred(nn.Linear):
    """A moving average that the loss uses, as a codebook is."""

    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        self.centre.lerp_(x.mean(0), 0.1)
        return super().forward(x - self.centre)


COMBINE = {"*.load": "sum", "level": "mean"}


@row("a buffer that micro-batches add to")
def test_a_buffer_that_loses_data_is_refused_by_the_third_step():
    for make, name in (Router, "load"), (Queue, "keys"), (Centred, "centre"):
        with pytest.raises(ValueError, match=f"(?s)({name}).*combine"):
            # In one of the router's steps, all micro-batches happen to count alike.
            train(make, steps=4 if make is Router else 3)
        train(make, check=False)
        train(make, combine={"*": "first"})
    train(Harmless, steps=6)


def test_combine_adds_up_or_averages_the_changes():
    model, rows = Router(), torch.rand(6, 4)
    model.level += 3
    reducer = samestep.GradientReducer(model, combine=COMBINE)
    reducer.backward(one_step(rows, 2), lambda x: model(x).sum())
    assert model.load.tolist() == torch.bincount((rows[:, 0] > 0.5).long(), minlength=2).tolist()
    torch.testing.assert_close(model.level, 1.5 + rows.mean())
    for combine, kind, words in [
        ({"*.lod": "sum"}, ValueError, "no such buffer"),
        ({"load": "add"}, ValueError, 'no rule "add"'),
        ("load", TypeError, "must map patterns to rules"),
    ]:
        with pytest.raises(kind, match=words):
            samestep.GradientReducer(model, combine=combine)


class Ramp(nn.Linear):
    calls = 0

    def __init__(self, most=0.5):
        super().__init__(4, 4)
        self.most = most

    def forward(self, x):
        self.calls += 1
        return F.dropout(super().forward(x), min(self.most, self.calls / 8))


@row("a module's plain number that a forward pass changes")
def test_a_number_counts_once_a_step_and_only_such_numbers_are_saved(tmp_path):
    assert (whole := train(Ramp)).calls == 4
    train(Ramp, steps=2, path=tmp_path / "run")
    assert digest_of(train(Ramp, path=tmp_path / "run")) == digest_of(whole)
    samestep.load_checkpoint(tmp_path / "run", model=(other := Ramp(most=0.1)))
    assert (other.calls, other.most) == (4, 0.1)


class OwnNoise(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.first, self.second = torch.Generator(), np.random.default_rng()

    def forward(self, x):
        return super().forward(x) * torch.rand(4, generator=self.first) * self.second.random()


def add_noise(model, step):
    for batch in step:
        batch[1] += torch.randn_like(batch[1])
    step.batches = [(index, x * np.random.rand()) for index, x in step.batches]


def test_iterating_a_step_keys_other_noise_than_the_reducer_and_gives_the_generators_back():
    step, model, inside = one_step(range(3)), nn.Linear(1, 1), []
    before = torch.get_rng_state()
    outside = [torch.rand(()).item() for _ in step]
    assert outside == [torch.rand(()).item() for _ in copy.deepcopy(step).batches]
    list(zip(step, step, strict=True))
    assert torch.equal(torch.get_rng_state(), before)

    def loss(batch):
        inside.append(torch.rand(()).item())
        return model.bias.sum()

    samestep.GradientReducer(model).backward(step, loss)
    with samestep.GradientReducer(model).accumulate(step) as total:
        for batch, _ in zip(total, step, strict=False):
            total.backward(loss(batch))
    assert len({*inside, *outside}) == 6 and inside[:3] == inside[3:]


def check_equal_weights():
    for make, options in [
        (Router, {"combine": COMBINE}),
        (Ramp, {}),
        (OwnNoise, {}),
        (Harmless, {"before": add_noise}),
    ]:
        one = digest_of(train(make, own_group(), **options))
        assert digest_of(train(make, **options)) == one, make
    with pytest.raises(ValueError, match="keys"):
        train(Queue)


def check_ranks_that_drift_apart():
    def drift(model, step):
        model[1].bias.data += (step.position == 12 and rank() == 1) * 1e-6

    make = lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))  # noqa: E731
    with pytest.raises(ValueError, match=r"1\.bias"):
        train(make, before=drift)
    train(make, before=drift, check=False)
    model, path = nn.Sequential(nn.Linear(99, 99), nn.BatchNorm1d(4)), Path(os.environ["FOLDER"])
    reducer = samestep.GradientReducer(model)
    samestep.save_checkpoint(path / "same", model=model)
    for name, tensor in ("weight", model[0].weight.data[37]), ("running_var", model[1].running_var):
        before = tensor[2].item()
        tensor[2] += rank()
        with loud(name):
            samestep.save_checkpoint(path / name, model=model)
        assert (path / name).exists(), reducer
        tensor[2] = before


def check_a_micro_batch_that_communicates():
    def loss(model, batch):
        dist.all_reduce(torch.ones(()))
        return plain_loss(model, batch)

    model = nn.Linear(4, 1)
    # In the second, the ranks have unequally many micro-batches, and in the third one has none.
    for size in 2 * world(), 2 * world() + 2, 2 * world() - 2:
        step = next(iter(shuffled(Noisy(48), 2).steps(size)))
        with pytest.raises((ValueError, RuntimeError), match="has communicated"):
            samestep.GradientReducer(model).backward(step, partial(loss, model))


def check_a_scaler_on_a_rank_without_a_micro_batch():
    def weights(group):
        samestep.set_seed(0)
        model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu", growth_interval=2)
        reducer, optimizer = (
            samestep.GradientReducer(model, group),
            torch.optim.SGD(model.parameters()),
        )
        for step in shuffled(Noisy(12), 2, group=group).steps(4):
            reducer.backward(step, lambda batch: scaler.scale(plain_loss(model, batch)))
            scaler.step(optimizer)
            scaler.update()
        return digest_of(model), scaler.get_scale()

    assert gathered(weights(None)) == [weights(own_group())] * world()


CHECKS = [
    check_a_scaler_on_a_rank_without_a_micro_batch,
    check_equal_weights,
    check_ranks_that_drift_apart,
    check_a_micro_batch_that_communicates,
]


@row("ranks whose weights drift apart")
@row("noise that is drawn in a loop over a step")
@row("a generator that a module holds")
@row("a micro-batch that communicates")
@row("a `GradScaler` on a rank without a micro-batch")
@each_check({3: CHECKS})
def test_on_ranks(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)


def one_ahead(steps):
    steps = iter(steps)
    last = next(steps)
    for step in steps:
        yield last
        last = step
    yield last


def on_a_thread(steps):
    ready = queue.Queue()
    thread = threading.Thread(target=lambda: [*map(ready.put, steps), ready.put(None)])
    thread.start()
    thread.join()
    return iter(ready.get, None)


@row("steps that are taken ahead of their training")
@pytest.mark.parametrize("ahead", [one_ahead, on_a_thread])
@pytest.mark.parametrize("lanes", [None, 2])
def test_a_state_counts_the_steps_that_were_trained(ahead, lanes):
    def make():
        return samestep.prepare(DataLoader(Rows(8, 8), 2), seed=0, lanes=lanes)

    def rest(loader):
        return [torch.cat(step.batches).tolist() for step in loader.steps(4)]

    model, loader, whole = nn.Linear(1, 1), make(), rest(make())
    reducer = samestep.GradientReducer(model)
    for number, step in enumerate(ahead(loader.steps(4)), 1):
        reducer.backward(step, lambda batch: model.bias.sum())
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            (resumed := make()).load_state_dict(loader.state_dict())
        assert (rest(resumed) if resumed.epoch == 0 else []) == whole[number:]
    assert number == 4


def test_two_reducers_each_have_a_generator_of_one_name():
    def draws(seed):
        models, seen = [nn.Linear(1, 1), nn.Linear(1, 1)], []
        for model in models:
            model.rng = torch.Generator().manual_seed(seed)
        reducers = list(map(samestep.GradientReducer, models))

        def loss(_):
            seen.extend(torch.rand((), generator=model.rng).item() for model in models)
            return models[0].weight.sum()

        reducers[0].backward(next(iter(shuffled(4).steps(4))), loss)
        return seen

    assert draws(0) == draws(1)
