"""Optimizers move between Python and C++. The reference is a run that stays in Python."""

from functools import partial

import pytest
import torch
from torch import nn, optim

import samestep
from support import BUILD, run

# The peer trains without a guard.
pytestmark = pytest.mark.filterwarnings("ignore:samestep. the checkpoint's (threads|choice of CPU)")
#: The options that tests/cpp/optimizer_peer.cpp starts with, and others.
PEERS = {
    "SGD": {"momentum": 0.8, "nesterov": True},
    "Adam": {"betas": (0.8, 0.6), "weight_decay": 0.1, "amsgrad": True},
    "AdamW": {"eps": 0.01},
}
OTHERS = {
    "SGD": {"momentum": 0.5, "dampening": 0.3, "weight_decay": 0.1},
    "Adam": {"betas": (0.5, 0.9), "eps": 0.1, "fused": True},
    "AdamW": {"weight_decay": 0.3, "amsgrad": True},
}


def build(kind, rate=0.2, **options):
    tensors = {"first": torch.arange(3.0), "idle": torch.ones(1), "last": torch.eye(2)}
    model = nn.ParameterDict(tensors)
    groups = [{"params": [model.first]}, {"params": [model.idle, model.last], "lr": rate / 4}]
    return {"model": model, "optimizer": getattr(optim, kind)(groups, rate, **options)}


def train(objects, steps):
    model = objects["model"]
    for _ in range(steps):
        objects["optimizer"].zero_grad()
        (model.first.sin().sum() * model.last.cos().sum()).backward()
        objects["optimizer"].step()
    return model.state_dict()


peer = partial(run, BUILD / "tests/cpp/optimizer_peer")


@pytest.mark.parametrize("kind", PEERS)
def test_python_goes_on_from_cpp(kind, tmp_path):
    peer(kind, "-", tmp_path / "file")
    samestep.load_checkpoint(tmp_path / "file", **(ours := build(kind, 9, **OTHERS[kind])))
    torch.testing.assert_close(train(ours, 3), train(build(kind, **PEERS[kind]), 6))


@pytest.mark.parametrize("kind", PEERS)
def test_cpp_goes_on_from_python_and_hands_back(kind, tmp_path):
    train(ours := build(kind, 0.1, **OTHERS[kind]), 3)
    samestep.save_checkpoint(tmp_path / "file", **ours)
    peer(kind, tmp_path / "file", tmp_path / "file")
    samestep.load_checkpoint(tmp_path / "file", **(back := build(kind)))
    torch.testing.assert_close(train(back, 3), train(ours, 6))


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("AdamW", {}, "AdamW"),
        ("SGD", {}, "SGD"),
        ("Adam", {"maximize": True}, "maximize=True"),
        ("RAdam", {}, "another kind"),
    ],
)
def test_cpp_refuses_what_is_not_its_adam(kind, options, words, tmp_path):
    train(ours := build(kind, **options), 1)
    samestep.save_checkpoint(tmp_path / "file", **ours)
    assert words in peer("Adam", tmp_path / "file", tmp_path / "out", status=1).stderr


@pytest.mark.parametrize(
    ("theirs", "kind", "words"),
    [("AdamW", "Adam", "Pass a torch.optim.AdamW"), ("RMSprop", "RMSprop", "Load it in C")],
)
def test_python_refuses_another_kind_and_changes_nothing(theirs, kind, words, tmp_path):
    peer(theirs, "-", tmp_path / "file")
    with pytest.raises(ValueError, match=words):
        samestep.load_checkpoint(tmp_path / "file", **(ours := build(kind)))
    assert ours["model"].last.equal(torch.eye(2))
