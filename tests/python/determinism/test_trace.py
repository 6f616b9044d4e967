"""Traces, and the command line that finds planted faults with them."""

import json
import re
import shutil
import struct
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch

import samestep
from samestep._cli.main import main
from support import BUILD, ROOT, Noisy, loss_of, make_model, run, shuffled, slowly, torchrun

PLANTED = Path(__file__).parents[1] / "programs/planted.py"


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNS", str(tmp_path / "runs"))
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)

    def call(name, *words):
        status = main([name, "--json", *map(str, words)])
        output = capfd.readouterr()
        verdict = json.loads(output.out)
        assert verdict.get("status", 0) == status
        return {**verdict, "stderr": output.err}

    return call


def check(command, fault, model="cnn", ranks=1, flags=()):
    launcher = [sys.executable] if ranks == 1 else torchrun(ranks)
    return command("check", *flags, "--", *launcher, PLANTED, fault, model)


RACY = {"cause": "op", "op": "planted::racy"}
#: For each fault of planted.py, the runs that `check` needs, and what it must say.
VERDICTS = {
    "init": (2, {"cause": "initial_weights", "step": 0}),
    "private": (2, {"cause": "batch", "step": 0}),
    "epoch": (2, {"cause": "batch", "step": 4}),
    "numpy": (4, {"cause": "generator", "step": 0}),
    "threads": (2, {"cause": "settings"}),
    "op": (4, {**RACY, "phase": "forward", "shapes": "float32[8,444]"}),
    "jitter": (4, {"cause": "op", "op": "planted::jitter"}),
    "backward": (4, {**RACY, "phase": "backward"}),
    "bit": (4, {**RACY, "step": 3, "rank": 1}),
    "reduction": (4, {"cause": "reduction"}),
    "set": (4, {"cause": "batch"}),
}


def assert_named(verdict, fault):
    runs, expected = VERDICTS[fault]
    assert {name: verdict[name] for name in ("status", *expected)} == {"status": 1, **expected}
    assert len(re.findall(r"check: run \d", verdict["stderr"])) == runs
    assert ("agreed under PYTHONHASHSEED=0" in verdict["advice"][0]) == (fault == "set")


@pytest.mark.parametrize("fault", VERDICTS)
def test_verdicts_on_stored_traces(command, fault, tmp_path, monkeypatch):
    """In place of training, each run copies the trace that it wrote when the fault was recorded."""
    if fault != "set":
        monkeypatch.setenv("PYTHONHASHSEED", "0")
    run("tar", "-xf", ROOT / "tests/data/planted/traces.tar.xz", "-C", tmp_path, fault)
    replay = 'cp -r "$0/$(basename "$SAMESTEP_TRACE")" "$SAMESTEP_TRACE"'
    assert_named(command("check", "--", "sh", "-c", replay, tmp_path / fault), fault)


@pytest.mark.parametrize(
    "fault",
    ["init", "numpy", "backward", *map(slowly, ["private", "epoch", "threads", "op", "jitter"])],
)
def test_planted_faults_are_named(command, fault, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert_named(verdict := check(command, fault), fault)
    if "op" in VERDICTS[fault][1]:
        file, line = verdict["source"].rsplit(":", 1)
        assert "The planted line" in Path(file).read_text().splitlines()[int(line) - 1]


@pytest.mark.slow
def test_a_set_of_strings_is_named(command, new_processes):
    verdict = check(command, "set", flags=["--steps", 2])
    assert_named(verdict, "set")
    assert "up to 4 times" in verdict["stderr"].splitlines()[0]


@pytest.mark.slow
def test_a_flipped_bit_on_one_rank_is_named(command):
    assert_named(check(command, "bit", ranks=2), "bit")


@pytest.mark.slow
def test_a_reduction_that_differs_is_named(command):
    assert_named(check(command, "reduction", ranks=2, flags=["--steps", 1]), "reduction")


@pytest.mark.parametrize(
    ("model", "ranks"), [("cnn", 1), ("transformer", 1), slowly("transformer", 2)]
)
def test_clean_runs_raise_no_alarm_even_at_op_level(command, tmp_path, model, ranks):
    launcher = [sys.executable] if ranks == 1 else torchrun(ranks)
    words = [
        "--keep",
        tmp_path / "kept",
        "--",
        "env",
        "SAMESTEP_TRACE_OPS_FROM=0",
        *launcher,
        PLANTED,
        "none",
        model,
    ]
    verdict = command("check", *words)
    assert (verdict["verdict"], verdict["steps_compared"]) == ("equal", 8), verdict
    assert any(
        '"phase":"backward"' in file.read_text()
        for file in tmp_path.glob(f"kept/trace-1/rank-{ranks - 1}.*")
    )


def test_trainers_that_resume_need_a_fresh_folder(command, tmp_path):
    trainer = [sys.executable, PLANTED, "resumes", "cnn"]
    assert command("check", "--", *trainer, "{run}")["status"] == 0
    verdict = command("check", "--", *trainer, tmp_path)
    assert verdict["status"] == 2
    assert "{run}" in verdict["summary"]


def test_cpp_programs_are_checked_too(command, tmp_path):
    trainer = BUILD / "tests/cpp/soak_trainer"
    verdict = command(
        "check", "--steps", 4, "--", *torchrun(2, "--no-python"), trainer, "{run}", 1, 9
    )
    assert (verdict["status"], verdict["steps_compared"]) == (0, 4), verdict
    verdict = command("check", "--steps", 2, "--", trainer, tmp_path, 0, 9)
    assert (
        "start at different positions (epoch 0, position 0; epoch 0, position 20)"
        in verdict["summary"]
    )


@pytest.mark.parametrize(
    ("words", "reason"),
    [(["false"], "status 1"), (["true"], "nothing was traced"), (["no such"], "cannot be started")],
)
def test_no_verdict(command, words, reason):
    verdict = command("check", "--", *words)
    assert verdict["status"] == 2
    assert reason in verdict["summary"]


def traced(folder, steps, level="step", checkpoint=None, name="loss", value=None):
    model, loader = make_model(), shuffled(Noisy(40))
    objects = {"model": model, "loader": loader, "optimizer": torch.optim.Adam(model.parameters())}
    if checkpoint and checkpoint.exists():
        samestep.load_checkpoint(checkpoint, **objects)
    reducer = samestep.GradientReducer(model)
    with samestep.trace(folder, level) as trace:
        for step in islice(loader.steps(8), steps):
            loss = reducer.backward(step, lambda batch: loss_of(model, batch))
            trace.record(name, loss if value is None else value)
            objects["optimizer"].step(closure=lambda: None)
    if checkpoint:
        samestep.save_checkpoint(checkpoint, **objects)
    return folder


def test_a_resumed_run_is_lined_up_by_step(command, tmp_path):
    whole = traced(tmp_path / "whole", 5)
    traced(tmp_path / "both", 2, checkpoint=tmp_path / "file")
    shutil.copy(tmp_path / "file", tmp_path / "copy")
    assert (
        command("diff", whole, traced(tmp_path / "both", 3, checkpoint=tmp_path / "file"))[
            "steps_compared"
        ]
        == 5
    )
    late = traced(tmp_path / "late", 3, checkpoint=tmp_path / "copy", value=1)
    assert [command("diff", late, whole)[name] for name in ("cause", "step")] == ["value", 3]


def test_a_killed_trace_is_readable_and_a_damaged_one_gets_no_verdict(command, tmp_path):
    whole, other = traced(tmp_path / "whole", 3, "op"), traced(tmp_path / "other", 3, "op")
    text = (file := other / "rank-0.0.jsonl").read_text()
    file.write_text(text[: text.rindex('"kind":"weights"')])
    verdict = command("diff", whole, other)
    assert (verdict["status"], verdict["steps_compared"]) == (2, 2)
    assert "rank-0.0.jsonl has no end" in verdict["summary"]
    file.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert command("diff", whole, other)["steps_compared"] == 3
    for damaged, reason in [
        (text.replace("aten::", "atom::", 1), "checksum"),
        (text.replace('"version":1', '"version":2'), "upgrade"),
        ("", "no traced step"),
    ]:
        file.write_text(damaged)
        verdict = command("diff", whole, other)
        assert (verdict["status"], reason in verdict["summary"]) == (2, True)


@pytest.mark.parametrize("write", ["none", "op", "data", "numpy", "view"])
def test_an_ops_input_has_the_digest_of_its_present_bytes(write, tmp_path):
    """A large result's digest is remembered. The reference is a copy that no op has made."""
    with samestep.trace(tmp_path, "op"):
        result = torch.arange(50_000.0).cos()
        if write == "numpy":
            result.numpy()[777] = 5
        elif write != "none":
            {"op": result, "data": result.data, "view": result.data[777:778]}[write].mul_(2)
        result.sin()
        torch.from_numpy(result.numpy().copy()).sin()
    lines = [json.loads(line) for line in next(tmp_path.iterdir()).read_text().splitlines()]
    ours, theirs = (line["in"] for line in lines if line.get("name") == "aten::sin")
    assert ours == theirs


def test_an_op_that_samestep_calls_has_the_line_of_its_caller(tmp_path):
    lines = next(traced(tmp_path, 1, "op").iterdir()).read_text().splitlines()
    sources = {json.loads(line).get("source", "").rpartition(":")[0] for line in lines}
    assert {Path(source).name for source in sources} == {"", "support.py", "test_trace.py"}


def test_labels_are_printed_as_text(tmp_path, capsys):
    folders = [
        str(traced(tmp_path / str(value), 1, name="\x1b[2J%s{0}", value=value)) for value in (1, 2)
    ]
    assert main(["diff", *folders]) == 1
    assert r'"\x1b[2J%s{0}"' in capsys.readouterr().out


def test_a_trace_holds_no_sample_contents(tmp_path):
    samples = [{"x": torch.full((4,), 31337.25), "text": "confidential", "id": 987654321}] * 4
    model = torch.nn.Linear(4, 1)
    with samestep.trace(tmp_path, "op") as trace:
        for loader in (torch.utils.data.DataLoader(samples, 2), shuffled(samples, 2)):
            for batch in loader:
                (model(batch["x"]).sum() * batch["x"][0, 0].item()).backward()
                trace.record("batch", batch)
                torch.optim.SGD(model.parameters()).step()
    text = (tmp_path / "rank-0.0.jsonl").read_text()
    assert text.count('"kind":"batch"') == 4
    packed = [struct.pack(form, 31337.25).hex() for form in ("<f", ">f", "<d", ">d")]
    assert not any(
        secret in text
        for secret in ["31337.", "confidential", "987654321", f"{987654321:x}", *packed]
    )
    header = json.loads(text.splitlines()[0])
    assert {
        "samestep",
        "torch",
        "kernels",
        "gpu",
        "deterministic",
        "cudnn_benchmark",
    } <= set(header)


def test_env_lists_threats():
    def threats(**variables):
        output = run(sys.executable, "-m", "samestep", "env", "--json", **variables).stdout
        return {threat["name"] for threat in json.loads(output)["threats"]}

    assert threats(PYTHONHASHSEED="", ONEDNN_MAX_CPU_ISA="AVX2", NVIDIA_TF32_OVERRIDE="1") >= {
        "PYTHONHASHSEED",
        "ONEDNN_MAX_CPU_ISA",
        "NVIDIA_TF32_OVERRIDE",
    }
    assert not threats(PYTHONHASHSEED="0", OMP_NUM_THREADS="2") & {"PYTHONHASHSEED", "threads"}


def test_env_names_kernel_libraries_that_the_guard_cannot_reach(command, tmp_path, monkeypatch):
    def threats():
        return {threat["name"] for threat in command("env")["threats"]}

    before = threats()
    (tmp_path / "liger_kernel.py").write_text("raise SystemExit('It must not be imported.')")
    monkeypatch.syspath_prepend(tmp_path)
    assert threats() - before == {"liger_kernel"}
