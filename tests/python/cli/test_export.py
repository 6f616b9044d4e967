"""samestep export. The safetensors library reads what it writes."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import samestep
from samestep._cli.main import main
from sharding import net, shard
from support import FROZEN, ROOT, make_model, need, on_ranks, shuffled


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(file, *flags):
        assert main(["export", str(file), "out.safetensors", *flags]) == 0
        return need("safetensors.torch").load_file("out.safetensors")

    return call


def same(ours, theirs):
    torch.testing.assert_close(ours, dict(theirs), rtol=0, atol=0)


def test_a_model_keeps_its_names_dtypes_and_bits(export, capsys):
    model = net()
    model.add_module("conv", nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last))
    model.register_buffer('empty "é"', torch.ones(0, 3))
    for number, dtype in enumerate(
        (torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.uint16)
    ):
        model.register_buffer(f"odd{number}", torch.arange(3).to(dtype))
    optimizer = torch.optim.Adam(model.parameters())
    samestep.save_checkpoint("run", net=model, optimizer=optimizer, loader=shuffled(8), steps=3)
    same(export("run"), model.state_dict())
    assert "Left out: loader, optimizer." in capsys.readouterr().out
    assert sorted(os.listdir()) == ["out.safetensors", "run"]


def test_several_objects_get_their_names_as_prefixes(export):
    both = nn.ModuleDict({"maker": make_model(1), "critic": make_model(2)})
    samestep.save_checkpoint("run", **both, scale=nn.Parameter(torch.tensor(0.5)))
    same(export("run"), both.state_dict())
    same(export("run", "--object", "critic"), both.critic.state_dict())
    expected = {**both.maker.state_dict(prefix="maker."), "scale": torch.tensor(0.5)}
    same(export("run", "--object", "maker", "--object", "scale"), expected)


def check_saving_shards():
    samestep.save_checkpoint(Path(os.environ["FOLDER"], "model.samestep"), model=shard(net(4)))


def test_shards_are_joined(export, tmp_path):
    on_ranks(3, check_saving_shards, folder=tmp_path)
    assert len(os.listdir("model.samestep.shards")) == 3
    same(export("model.samestep"), net(4).state_dict())
    # A Trainer's checkpoint is a folder with this file, and Lightning's has one in PATH.shards.
    same(export(tmp_path), net(4).state_dict())
    torch.save({"samestep_shards": "0a"}, "last.ckpt")
    shutil.copytree("model.samestep.shards", "last.ckpt.shards/0a.shards")
    shutil.copy("model.samestep", "last.ckpt.shards/0a")
    same(export("last.ckpt"), net(4).state_dict())


@pytest.mark.filterwarnings("ignore:samestep. the checkpoint")
def test_a_released_checkpoint_of_cpp(export):
    model = nn.ParameterDict({"weight": torch.zeros(2)})
    samestep.load_checkpoint(FROZEN / "cpp.samestep", model=model)
    same(export(FROZEN / "cpp.samestep"), model.state_dict())


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["run", "out.safetensors", "--object", "nett"], "'nett'. What --object can name: net"),
        (["bare", "out.safetensors"], "no tensors of a model"),
        (["out.safetensors", "run"], "must end in .safetensors"),
        (["run", "link.safetensors"], "the checkpoint itself"),
        (["run", "missing/out.safetensors"], "No such file"),
        (["cut", "out.safetensors"], "damaged"),
        (["wide", "out.safetensors"], "complex128, which safetensors lacks"),
        ([str(ROOT / "README.md"), "out.safetensors"], "checkpoint"),
    ],
)
def test_a_refusal_names_its_cause_and_loses_nothing(words, said, export, capsys):
    samestep.save_checkpoint("run", net=make_model())
    samestep.save_checkpoint("bare", steps=1)
    samestep.save_checkpoint("wide", net=nn.Linear(1, 1, dtype=torch.complex128))
    Path("cut").write_bytes(Path("run").read_bytes()[:-9])
    Path("link.safetensors").symlink_to("run")
    export("run")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    with pytest.raises(SystemExit, match="2"):
        main(["export", *words])
    assert said in capsys.readouterr().err
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


@pytest.mark.parametrize("key", ["__metadata__", "caf\udce9"])
def test_a_key_that_safetensors_cannot_read_is_refused(tmp_path, capsys, key):
    samestep.save_checkpoint(tmp_path / "run", model=torch.nn.ParameterDict({key: torch.ones(2)}))
    with pytest.raises(SystemExit):
        main(["export", str(tmp_path / "run"), str(tmp_path / "out.safetensors")])
    assert "cannot hold a tensor named" in capsys.readouterr().err
    assert not (tmp_path / "out.safetensors").exists()


def test_inspect_shows_none_and_false_as_they_are(tmp_path, capsys):
    samestep.save_checkpoint(tmp_path / "run", best=None, done=False, begun=True)
    main(["inspect", str(tmp_path / "run")])
    assert {"best = None", "done = False", "begun = True"} <= set(
        capsys.readouterr().out.split("\n")
    )


@pytest.mark.parametrize("name", [b"caf\xe9", b"a\x1b[2J\nb"])
def test_a_path_with_any_bytes_gives_the_right_error_as_text(tmp_path, name):
    path = os.fsencode(tmp_path) + b"/missing/" + name
    with pytest.raises(FileNotFoundError) as caught:
        samestep.load_checkpoint(path)
    assert str(caught.value).isprintable() and "missing" in str(caught.value)
    with pytest.raises(FileNotFoundError) as caught:
        samestep.TokenFiles(path, "uint16")
    assert str(caught.value).isprintable()
