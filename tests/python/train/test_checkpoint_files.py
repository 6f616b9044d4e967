"""How a checkpoint replaces its file, and how it is read."""

import os
import weakref

import pytest
import torch
from torch import nn

import samestep


def test_a_save_goes_through_links_and_keeps_the_mode(tmp_path):
    (tmp_path / "disk").mkdir()
    target, latest, link = tmp_path / "disk/run", tmp_path / "latest", tmp_path / "link"
    latest.symlink_to("disk/run")
    link.symlink_to(latest)
    samestep.save_checkpoint(link, steps=0)
    for steps, mode in enumerate((0o600, 0o444, 0o664), 1):
        target.chmod(mode)
        samestep.save_checkpoint(link, steps=steps)
        assert (target.stat().st_mode & 0o777, samestep.load_checkpoint(target)) == (
            mode,
            {"steps": steps},
        )
    assert link.is_symlink() and latest.is_symlink() and os.listdir(target.parent) == ["run"]
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="loop"):
        samestep.save_checkpoint(tmp_path / "loop", steps=1)


def trained(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3, 2))
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 2, 2, 2)).square().sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def test_a_load_holds_nothing_twice(tmp_path, monkeypatch):
    saved, loaded, states = trained(0), trained(1), []
    samestep.save_checkpoint(tmp_path / "run", **saved)
    weight = loaded["model"][2].weight
    old = weakref.ref(loaded["optimizer"].state[weight]["exp_avg"])
    loaded["model"].register_load_state_dict_pre_hook(
        lambda _, state, *rest: states.append(dict(state))
    )
    make_room, old_was_alive = torch.empty_like, []

    def watched(form, **options):
        old_was_alive.extend([old() is not None] * (form.dim() > 0))
        return make_room(form, **options)

    monkeypatch.setattr(torch, "empty_like", watched)
    samestep.load_checkpoint(tmp_path / "run", **loaded)
    assert old_was_alive == [False] * 8
    assert states[-1].keys() == saved["model"].state_dict().keys()
    assert states[-1]["2.weight"].data_ptr() == weight.data_ptr()
    both = [
        [s["model"].state_dict(), s["optimizer"].state_dict()["state"]] for s in (loaded, saved)
    ]
    torch.testing.assert_close(*both, rtol=0, atol=0, check_stride=True)


def test_an_optimizer_with_a_hook_sees_its_real_state(tmp_path):
    saved, loaded, seen = trained(0), trained(1), []
    samestep.save_checkpoint(tmp_path / "run", **saved)
    loaded["optimizer"].register_load_state_dict_pre_hook(
        lambda _, state: seen.append(state["state"])
    )
    samestep.load_checkpoint(tmp_path / "run", **loaded)
    torch.testing.assert_close(seen, [saved["optimizer"].state_dict()["state"]])


def test_a_file_that_is_overwritten_during_a_load_is_noticed(tmp_path):
    path, model = tmp_path / "run", nn.Linear(300, 300)
    samestep.save_checkpoint(path, model=nn.Linear(300, 300))

    def overwrite(*_):
        with path.open("r+b") as file:
            file.seek(100_000)
            file.write(b"other")

    model.register_load_state_dict_pre_hook(overwrite)
    with pytest.raises(OSError, match="overwritten"):
        samestep.load_checkpoint(path, model=model)


def test_a_lone_parameter_is_loaded_in_place(tmp_path):
    samestep.save_checkpoint(tmp_path / "run", scale=nn.Parameter(torch.tensor(2.5)))
    scale = nn.Parameter(torch.zeros(()))
    for others, words in [({"bias": scale}, "is missing"), ({"model": nn.ReLU()}, "no object")]:
        with pytest.raises(ValueError, match=words):
            samestep.load_checkpoint(tmp_path / "run", scale=scale, **others)
    with pytest.raises(ValueError, match=r"of shape \(2\) in the model"):
        samestep.load_checkpoint(tmp_path / "run", scale=nn.Parameter(torch.zeros(2)))
    assert scale == 0
    samestep.load_checkpoint(tmp_path / "run", scale=scale)
    assert scale == 2.5
