"""A Checkpointer refuses a run that it could not resume, and no run that it could."""

import copy
import os
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import samestep
from sharding import assert_same, loader_of, loss_of, net, whole
from support import on_ranks

row = pytest.mark.row


class Stop(Exception):
    pass


def parts(optimizer=torch.optim.AdamW):
    model = net()
    model.unused.requires_grad_(False)
    optimizer = optimizer(model.parameters(), lr=0.01)
    scheduler = lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader_of()}


def without(objects, *names):
    return {name: item for name, item in objects.items() if name not in names}


def train(folder, made, objects, stop=None, after_step=None, **options):
    """Three epochs of four steps, with a scheduler that steps after each. Returns the weights."""
    model, loader = made["model"], made["loader"]
    reducer = samestep.GradientReducer(model)
    with suppress(Stop), samestep.Checkpointer(folder, objects, every=1, **options) as run:
        while loader.epoch < 3:
            for step in loader.steps(10):
                reducer.backward(step, partial(loss_of, model))
                made["optimizer"].step()
                if after_step:
                    after_step()
                run.step()
                if run.steps == stop:
                    raise Stop
            if "scheduler" in made:
                made["scheduler"].step()
    return whole(model.state_dict())


def unbroken(folder):
    return train(folder / "unbroken", made := parts(), made)


@row("a loader or an optimizer that is left out of the saved objects")
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("loader", "a loader that"),
        ("optimizer", r"an optimizer \(AdamW\) that"),
        ("model", r"a model or a parameter \(of shape \(.+\), in optimizer\) that"),
    ],
)
def test_what_is_forgotten_is_refused_before_any_save(name, words, tmp_path):
    with pytest.raises(ValueError, match=words + " is not among its objects"):
        train(tmp_path, made := parts(), without(made, name))
    assert list(tmp_path.iterdir()) == []


def test_a_run_that_is_refused_late_goes_on_once_the_object_is_added(tmp_path):
    with pytest.raises(ValueError, match=r"a scheduler \(StepLR\) that is not among"):
        train(tmp_path, made := parts(), without(made, "scheduler"))
    with pytest.warns(UserWarning, match=r"has no \[scheduler\]"):
        resumed = train(tmp_path, made := parts(), made)
    assert_same(resumed, unbroken(tmp_path))


def test_without_the_check_it_saves_what_it_is_given(tmp_path):
    train(tmp_path, made := parts(), without(made, "loader"), stop=2, check=False)
    assert (tmp_path / "step-000000002.samestep").exists()


def test_a_renamed_object_does_not_start_anew(tmp_path):
    train(tmp_path, made := parts(), made, stop=2)
    with pytest.raises(ValueError, match="no object named data"):
        train(tmp_path, made := parts(), {**without(made, "loader"), "data": made["loader"]})


def test_an_optimizer_without_state_counts_only_once_its_rate_changes(tmp_path):
    made = parts(torch.optim.SGD)
    train(tmp_path / "a", without(made, "scheduler"), without(made, "scheduler", "optimizer"))
    with pytest.raises(ValueError, match=r"an optimizer \(SGD\)"):
        train(tmp_path / "b", made := parts(torch.optim.SGD), without(made, "optimizer"))


def test_a_forgotten_second_model_and_a_lone_parameter(tmp_path):
    model, other, scale = nn.Linear(2, 2), nn.Linear(2, 2), nn.Parameter(torch.ones(3))
    optimizer = torch.optim.AdamW([*model.parameters(), *other.parameters(), scale])
    objects = {"model": model, "other": other, "scale": scale, "optimizer": optimizer}
    for name, shape in ("other", "2, 2"), ("scale", "3"):
        run = samestep.Checkpointer(tmp_path, without(objects, name))
        with pytest.raises(ValueError, match=rf"of shape \({shape}\)"), run:
            run.step()
    other.requires_grad_(False)
    for _ in range(2):
        with samestep.Checkpointer(tmp_path, without(objects, "other")) as run:
            run.step()
    assert run.steps == 2


@pytest.mark.parametrize("call", ["step", "save"])
def test_the_loader_of_a_loop_without_a_reducer(call, tmp_path):
    loader = loader_of()
    with pytest.raises(ValueError, match="a loader"), samestep.Checkpointer(tmp_path, {}) as run:
        for _ in loader:
            getattr(run, call)()


def test_a_loader_that_is_made_inside_the_block_and_feeds_several_steps(tmp_path):
    reducer = samestep.GradientReducer(model := net())
    with pytest.raises(ValueError, match="a loader"), samestep.Checkpointer(tmp_path, {}) as run:
        for step in loader_of().steps(10):
            reducer.backward(step, partial(loss_of, model))
            run.step()
    assert run.steps == 1


def test_a_loader_for_each_step_needs_no_saving(tmp_path):
    def rollouts(folder, steps):
        samestep.set_seed(0)
        model = nn.Linear(3, 3)
        reducer, optimizer = samestep.GradientReducer(model), torch.optim.AdamW(model.parameters())
        with samestep.Checkpointer(folder, {"model": model, "optimizer": optimizer}) as run:
            while run.steps < steps:
                loader = samestep.prepare(DataLoader(torch.randn(8, 3), 2, shuffle=True), seed=0)
                for step in loader.steps(4):
                    reducer.backward(step, lambda x: model(x).square().mean())
                    optimizer.step()
                run.step()
        return whole(model.state_dict())

    rollouts(tmp_path / "a", 2)
    assert_same(rollouts(tmp_path / "a", 4), rollouts(tmp_path / "b", 4))


class Holder:
    """Holds the whole state, as torch's recipe for distributed checkpoints does, and copies it."""

    def __init__(self, made):
        self.model, self.optimizer = made["model"], made["optimizer"]
        self.others = without(made, "model", "optimizer")

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        others = {name: item.state_dict() for name, item in self.others.items()}
        return copy.deepcopy({"model": model, "optimizer": optimizer, **others})

    def load_state_dict(self, state):
        states = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **states)
        for name, item in self.others.items():
            item.load_state_dict(state[name])


@pytest.mark.parametrize("listed", [(), ("optimizer",)])
def test_what_an_object_of_the_callers_saves_counts(listed, tmp_path):
    for stop in 6, None:
        made = parts()
        objects = {"all": Holder(made), **{name: made[name] for name in listed}}
        resumed = train(tmp_path, made, objects, stop)
        assert "state_dict" not in vars(made["scheduler"])
    assert_same(resumed, unbroken(tmp_path))


def test_the_schedulers_inside_another_count(tmp_path):
    def chained():
        made = parts()
        inner = [made["scheduler"], lr_scheduler.ExponentialLR(made["optimizer"], 0.9)]
        made["scheduler"] = lr_scheduler.ChainedScheduler(inner)
        return made, made

    train(tmp_path / "a", *chained(), stop=6)
    assert_same(train(tmp_path / "a", *chained()), train(tmp_path / "b", *chained()))


def test_what_does_not_train_the_model_may_stay_out(tmp_path):
    made, probe = parts(), nn.Linear(1, 1)
    earlier = torch.optim.AdamW(made["model"].parameters())
    warm_up, probing = lr_scheduler.LinearLR(earlier), torch.optim.AdamW(probe.parameters())
    evaluation, peeks = loader_of(), iter(loader_of())

    def evaluate():
        list(evaluation)
        next(peeks, None)
        probe(torch.ones(1)).backward()
        probing.step()

    assert_same(train(tmp_path, made, made, after_step=evaluate), unbroken(tmp_path))
    assert warm_up.last_epoch == 0


def test_a_wrapper_of_a_saved_optimizer_may_stay_out(tmp_path):
    class Wrapper(torch.optim.Optimizer):
        """It shows the inner one's state, as accelerate's wrapper does."""

        def __init__(self, inner):
            self.state, self.param_groups, self.step = inner.state, inner.param_groups, inner.step

    made = parts()
    wrapped = {**made, "optimizer": Wrapper(made["optimizer"])}
    assert_same(train(tmp_path, wrapped, made), unbroken(tmp_path))


def check_all_ranks_refuse():
    for name in "loader", "optimizer", "model":
        with pytest.raises(ValueError, match="is not among its objects"):
            train(os.environ["FOLDER"], made := parts(), without(made, name))


def test_on_ranks(tmp_path):
    on_ranks(2, check_all_ranks_refuse, tmp_path)
