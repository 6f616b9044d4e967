"""A loop of one's own that is stopped anywhere, and resumed, ends as the unbroken one does."""

import copy
import json
import os
import random
import signal
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import samestep
from support import (
    Noisy,
    Rows,
    digest_of,
    each_check,
    flat,
    gathered,
    loss_of,
    loud,
    make_model,
    need,
    on_ranks,
    rank,
    shuffled,
    slowly,
)

row = pytest.mark.row


class Stopped(BaseException):
    pass


@contextmanager
def handling(handler, number=signal.SIGTERM):
    before = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, before)


class Program:
    """Dropout, draws between steps, two schedulers, an evaluation and early stopping."""

    def __init__(self, path, at=None, act=None):
        self.path, self.at, self.act, self.points = path, at, act, []
        samestep.set_seed(0)
        self.model = model = make_model()
        model.register_buffer("seen", torch.zeros(()))
        self.loader, self.reducer = (
            shuffled(Noisy(22), 2),
            samestep.GradientReducer(model, combine={"seen": "first"}),
        )
        self.optimizer = optimizer = torch.optim.Adam(model.parameters(), 0.05)
        self.by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.by_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        self.values = {"steps": 0, "waited": 0}
        names = "model", "loader", "optimizer", "by_step", "by_epoch"
        self.objects = {name: getattr(self, name) for name in names}

    def point(self, name):
        # A rank passes the points in the loss function once for each of its micro-batches.
        if name not in self.points[-2:]:
            self.points.append(name)
            if len(self.points) - 1 == self.at:
                self.act(self, name)

    def save(self):
        samestep.save_checkpoint(self.path, **self.objects, **self.values)

    def save_and_stop(self):
        self.save()
        raise Stopped

    def loss(self, batch):
        self.model.seen = (self.model.seen * 31 + batch[0].sum()) % 1009
        loss = loss_of(self.model, batch) * (1 + random.random() + np.random.randn())
        self.point("forward")
        loss.register_hook(lambda _: self.point("backward"))
        return loss

    def run(self):
        if self.path.exists():
            self.values = samestep.load_checkpoint(self.path, **self.objects)
        with suppress(Stopped), handling(self.save_and_stop):
            while self.values["waited"] < 2:
                for step in self.loader.steps(8):
                    self.point("handed out")
                    self.reducer.backward(step, self.loss)
                    self.point("reduced")
                    self.optimizer.step()
                    self.point("updated")
                    self.by_step.step()
                    self.model[0].bias.data += random.gauss() + np.random.randn() + torch.randn(())
                    self.values["steps"] += 1
                    self.point("step done")
                self.by_epoch.step()
                self.values["waited"] += loss_of(self.model, self.loader.batch_at(0, 0)).item() > 0
                self.point("epoch done")
        return self.values, digest_of(self.model)


def send_signal(program, point):
    signal.raise_signal(signal.SIGTERM)


def save_there(program, point):
    """Between the backward pass and the step's last line, only a handler can save rightly."""
    if point in ("forward", "backward", "step done", "epoch done"):
        program.save()


def save_there_and_stop(program, point):
    if point in ("forward", "backward", "step done", "epoch done"):
        program.save_and_stop()


def sweep(folder, act, stride=1):
    want = (whole := Program(folder / "whole")).run()
    assert want[0]["steps"] == 6
    for at in range(0, len(whole.points), stride):
        Program(folder / str(at), at, act).run()
        assert act is not send_signal or (folder / str(at)).exists()
        assert Program(folder / str(at)).run() == want, (at, whole.points[at])
        Program(folder / str(at), at % 5, act).run()
        assert Program(folder / str(at)).run() == want, (at, whole.points[at])


@row("noise that is drawn between steps")
@row("a save from a signal handler, or inside a step")
@row("a save on an epoch's last step")
@pytest.mark.parametrize("act", [send_signal, save_there, save_there_and_stop])
@pytest.mark.parametrize("stride", [3, slowly(1)])
def test_stopped_at_every_point(tmp_path, act, stride):
    sweep(tmp_path, act, stride)


def folder(name):
    return Path(os.environ["FOLDER"], name)


def check_signals_on_all_ranks():
    sweep(folder("signals"), send_signal, stride=2)


def check_a_save_inside_a_step_is_put_off():
    sweep(folder("inside"), save_there)


def check_a_signal_that_reaches_the_ranks_in_different_steps():
    want = Program(folder("whole")).run()
    stopped = Program(folder("late"), 5 if rank() == 0 else 6, send_signal).run()
    assert stopped[0]["steps"] == 2
    assert Program(folder("late")).run() == want


def check_a_signal_that_reaches_some_ranks_only_after_the_loop():
    (whole := Program(folder("whole"))).run()
    end = whole.points.index("epoch done")
    # The other ranks have run their evaluation by then, which has moved their batch norm.
    with loud("different values in model.1"):
        Program(folder("last"), end - 1 if rank() == 0 else end, send_signal).run()
    samestep.load_checkpoint(folder("last"), loader=whole.loader)
    assert (whole.loader.epoch, whole.loader.position) == (0, 22)


def draws():
    return [torch.rand(()).item(), np.random.randn(), random.gauss()]


def check_each_rank_gets_its_own_generators():
    loader = shuffled(8)
    samestep.set_seed(1)
    torch.manual_seed(rank())
    draws()
    samestep.save_checkpoint(folder("generators"), loader=loader)
    want = draws()
    samestep.load_checkpoint(folder("generators"), loader=loader)
    assert draws() == want
    if (all_draws := gathered(want)) and rank() == 0:
        folder("draws").write_text(json.dumps(all_draws))


def check_other_ranks_get_equal_generators_back_and_others_keyed():
    results, saved = [], json.loads(folder("draws").read_text())
    for seed in 5, 6:
        samestep.set_seed(seed)
        samestep.load_checkpoint(folder("generators"), loader=shuffled(8))
        results.append(draws())
    assert results[0] == results[1] and results[0][1:] == saved[0][1:]
    assert len({*gathered(results[0][0]), saved[0][0], saved[1][0]}) == 5


def check_a_resume_from_two_ranks():
    assert Program(folder("late")).run() == Program(folder("whole")).run()


def test_a_signal_that_reaches_the_ranks_in_different_steps(tmp_path):
    on_ranks(2, check_a_signal_that_reaches_the_ranks_in_different_steps, tmp_path)
    on_ranks(3, check_a_resume_from_two_ranks, tmp_path)


def test_each_rank_gets_its_own_generators_and_further_ranks_keyed_ones(tmp_path):
    on_ranks(2, check_each_rank_gets_its_own_generators, tmp_path)
    on_ranks(3, check_other_ranks_get_equal_generators_back_and_others_keyed, tmp_path)


CHECKS = [
    check_signals_on_all_ranks,
    check_a_save_inside_a_step_is_put_off,
    check_a_signal_that_reaches_some_ranks_only_after_the_loop,
]


@each_check({2: CHECKS}, backends=["gloo"], slow=[check_a_save_inside_a_step_is_put_off])
def test_on_several_ranks(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)


def test_generators_come_back_only_with_a_loader(tmp_path):
    model, loader = make_model(), shuffled(8)
    samestep.save_checkpoint(tmp_path / "run", model=model, loader=loader)
    first = draws()
    samestep.load_checkpoint(tmp_path / "run", model=model)
    assert not set(draws()) & set(first)
    samestep.load_checkpoint(tmp_path / "run", loader=loader)
    assert draws() == first


def test_a_signal_during_a_fetch_saves_the_programs_generators(tmp_path):
    class Signalling(Noisy):
        def __getitem__(self, index):
            if index == 5:
                signal.raise_signal(signal.SIGUSR1)
            return super().__getitem__(index)

    loader = samestep.prepare(DataLoader(Signalling(20), 2), check=False)
    with handling(
        lambda: samestep.save_checkpoint(tmp_path / "run", loader=loader), signal.SIGUSR1
    ):
        want = [(batch[0].tolist(), draws()) for batch in loader]
    samestep.load_checkpoint(tmp_path / "run", loader=loader)
    with handling(lambda: None, signal.SIGUSR1):
        assert [(batch[0].tolist(), draws()) for batch in loader] == want[2:]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGUSR2])
def test_handlers_of_other_signals_wait_too_but_ctrl_c_does_not(number):
    model, events = make_model(), []
    reducer, loader = samestep.GradientReducer(model), shuffled(Noisy(4), 2)
    with handling(lambda: events.append("handled"), number):
        for step in loader.steps(4):
            reducer.backward(step, lambda batch: loss_of(model, batch))
            signal.raise_signal(number)
            events.append("trained")
    assert events == ["trained", "handled"]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    for _ in loader.steps(4):
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    "wrap", [iter, lambda steps: need("tqdm").tqdm(steps)], ids=["bare", "bar"]
)
def test_a_handler_that_waits_for_a_break_can_still_exit(wrap):
    model, calls = make_model(), []
    reducer, steps = samestep.GradientReducer(model), shuffled(Noisy(20), 2).steps(4)
    with handling(lambda: (calls.append(1), sys.exit(143))), pytest.raises(SystemExit):
        for step in wrap(steps):
            reducer.backward(step, lambda batch: loss_of(model, batch))
            signal.raise_signal(signal.SIGTERM)
            assert not calls
            break
        for _ in range(500):
            time.sleep(0.01)
    assert calls == [1]


def test_a_handler_waits_for_both_loaders_of_a_zip_and_is_put_back():
    model, positions = make_model(), []
    reducer, loaders = samestep.GradientReducer(model), [shuffled(Noisy(20), 2) for _ in range(2)]
    with handling(lambda: positions.append([loader.position for loader in loaders])):
        own = signal.getsignal(signal.SIGTERM)
        for steps in zip(*(loader.steps(4) for loader in loaders), strict=True):
            for step in steps:
                if step is steps[0] and step.position == 4:
                    signal.raise_signal(signal.SIGTERM)
                reducer.backward(step, lambda batch: loss_of(model, batch))
        assert positions == [[8, 8]] and signal.getsignal(signal.SIGTERM) is own


KINDS = {
    "shuffled": lambda: shuffled(10),
    "drop_last": lambda: shuffled(10, drop_last=True),
    "sequential": lambda: samestep.prepare(DataLoader(range(10), 4)),
    "stream": lambda: samestep.prepare(DataLoader(Rows(4, 6, seed=1), 4), seed=0),
    "lanes": lambda: samestep.prepare(DataLoader(Rows(4, 6, seed=1), 2), seed=0, lanes=2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_remembers_an_open_pass(kind):
    make = KINDS[kind]
    inside = [old.state_dict() for old in [make()] for _ in old][-1]
    ended = make()
    list(ended)
    after, following = ended.state_dict(), flat(ended)
    assert inside == {**after, "open": 1}

    (loader := make()).load_state_dict(inside)
    assert (loader.epoch, loader.position) == (0, inside["size"])
    assert loader.state_dict()["open"] and copy.deepcopy(loader).epoch == 0
    loader.set_epoch(0)
    assert list(loader) == [] and "open" not in loader.state_dict()
    assert (loader.epoch, loader.position) == (1, 0) and flat(loader) == following

    loader.load_state_dict(inside)
    loader.set_epoch(1)
    assert flat(loader) == following
    loader.load_state_dict(after)
    assert loader.epoch == 1 and flat(loader) == following


def test_a_dropped_pass_and_steps_across_epochs_leave_none_open():
    loader = shuffled(8)
    for _ in loader:
        if loader.end_of_dataloader:
            assert copy.deepcopy(loader).epoch == 1
            break
    assert "open" not in loader.state_dict()
    next(steps := iter(loader.steps(8, across_epochs=True)))
    assert loader.state_dict()["position"] == 8 and "open" not in loader.state_dict()
    del steps


def test_a_rollback_to_an_open_pass_runs_the_code_after_it_once():
    loader, events, state = shuffled(8), [], None
    while loader.epoch < 2:
        for _ in loader:
            events.append("step")
            if len(events) == 2:
                state = loader.state_dict()
            elif len(events) == 4:
                loader.load_state_dict(state)
        events.append("end")
    assert events == ["step", "step", "end", "step", "end", "step", "step", "end"]


def test_a_handler_that_raises_on_an_epochs_last_step_leaves_the_pass_open():
    model, loader = make_model(), shuffled(Noisy(4), 2)
    reducer = samestep.GradientReducer(model)
    with handling(partial(sys.exit, 143)), pytest.raises(SystemExit):
        for step in loader.steps(4):
            reducer.backward(step, partial(loss_of, model))
            signal.raise_signal(signal.SIGTERM)
    assert loader.state_dict()["open"]
