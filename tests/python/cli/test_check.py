"""`samestep check` says that runs agree only if it has seen both whole."""

import json
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import samestep
from support import BUILD, FROZEN, Noisy, need, run, shuffled, slowly
from test_trace import command, traced  # noqa: F401

TRAINER = """
import multiprocessing, os, subprocess, sys, torch
torch.set_num_threads(1)
torch.manual_seed(0)
def chance():
    return int.from_bytes(os.urandom(4), "little") / 2**32
def build():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    return model, torch.optim.SGD(model.parameters(), 0.1)
def train(noise=0.0, steps=3, built=None):
    model, optimizer = built or build()
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.randn(8, 4) * (1 + noise)) * torch.randn(8, 4)).sum().backward()
        optimizer.step()
    return model
"""


@pytest.fixture
def checked(command, tmp_path):  # noqa: F811
    def check(program, line="$0 $1", flags=()):
        (file := tmp_path / "program.py").write_text(TRAINER + textwrap.dedent(program))
        verdict = command("check", *flags, "--", "sh", "-c", line, sys.executable, file)
        return verdict, (verdict["status"], verdict["cause"])

    return check


@pytest.mark.slow
def test_each_stage_of_a_command_is_compared(checked):
    program = "train(chance() * (sys.argv[1] == 'noisy'), int(sys.argv[2]))"
    verdict, outcome = checked(program, "$0 $1 quiet 3 && $0 $1 quiet 2")
    assert outcome == (0, None)
    assert (verdict["processes"], verdict["steps_compared"], verdict["tensors"]) == (2, 5, 7)
    assert (
        "2 processes, with 4 parameters and 3 buffers after each step and at the end"
        in verdict["summary"]
    )
    verdict, outcome = checked(program, "$0 $1 noisy 3 && $0 $1 quiet 3")
    assert outcome[0] == 1 and "rank-0.0.jsonl" in verdict["summary"]


@pytest.mark.slow
def test_steps_stops_every_stage(checked):
    verdict, outcome = checked("train(steps=10**9)", "$0 $1 && $0 $1", ["--steps", 2])
    assert (outcome, verdict["steps_compared"]) == ((0, None), 4)
    assert "at the end" not in verdict["summary"]


CHILDREN = """
    def child(noise):
        torch.manual_seed(1)
        train(noise)
    if __name__ == "__main__":
        context = multiprocessing.get_context({how!r})
        children = [context.Process(target=child, args=[n]) for n in {noises}]
        [one.start() for one in sorted(children, key=lambda _: chance())]
        [one.join() for one in children]
        train()
"""


@pytest.mark.parametrize("how", ["fork", slowly("spawn")])
def test_trainers_that_a_program_starts_are_compared_in_any_sequence(checked, how):
    verdict, outcome = checked(
        CHILDREN.format(how=how, noises="(1, 2, 3)" if how == "fork" else "(1,)")
    )
    assert (outcome, verdict["processes"]) == ((0, None), 4 if how == "fork" else 2), verdict
    if how == "fork":
        assert checked(CHILDREN.format(how=how, noises="(1, chance())"))[1][0] == 1


@pytest.mark.slow
def test_a_trainer_that_outlives_the_command_is_waited_for(checked, new_processes):
    program = """
        import time
        if os.fork() == 0:
            built = build()
            train(built=built)
            time.sleep(3)
            train(built=built)
        else:
            while not os.path.exists(os.environ["SAMESTEP_TRACE"] + "/rank-0.1.jsonl"):
                time.sleep(0.05)
    """
    verdict, outcome = checked(program)
    assert (outcome, verdict["steps_compared"]) == ((0, None), 6), verdict


def test_steps_after_one_that_raised_are_seen(checked):
    program = """
        built = build()
        try:
            built[1].step(lambda: 1 / 0)
        except ZeroDivisionError:
            train(built=built)
            train(chance(), built=built)
    """
    verdict, outcome = checked(program)
    assert (outcome[0], verdict["step"]) == (1, 3)


@pytest.mark.parametrize(
    ("program", "cause", "words"),
    [
        (
            "built = build(); built[0][1].running_var += chance(); train(built=built)",
            "buffers",
            "1.running_var",
        ),
        ("model = train(); model[0].bias.data += chance()", "final", "1 of 7 tensors"),
        (
            "model = train(); model[1] = torch.nn.Linear(1, 1); model[1].bias.data += chance()",
            "final",
            "run ends",
        ),
        (
            "def main(): train()[1].running_mean = torch.tensor(chance())\nmain()",
            "final",
            "when the run ends",
        ),
    ],
)
def test_buffers_and_the_end_are_compared(checked, program, cause, words):
    verdict, outcome = checked(program)
    assert outcome == (1, cause) and words in verdict["summary"], verdict


@pytest.mark.parametrize(
    ("program", "line"), [("train(); os._exit(0)", "$0 $1"), ("train(); 1 / 0", "$0 $1; true")]
)
def test_a_run_without_an_end_gets_no_verdict(checked, program, line):
    verdict, outcome = checked(program, line)
    assert (outcome, verdict["steps_compared"]) == ((2, None), 3)
    assert "has no end" in verdict["summary"]


def test_a_trainer_that_fails_in_its_first_step_gets_no_verdict(checked):
    program = """
        fail = lambda: [1 / 0 for _ in torch.utils.data.DataLoader([1])]
        child = multiprocessing.get_context("fork").Process(target=fail)
        train(), child.start(), child.join()
    """
    verdict, outcome = checked(program)
    assert outcome == (2, None) and "within its first step" in verdict["summary"]


def test_tasks_may_be_dealt_differently(checked):
    program = """
        second = os.path.exists(os.environ["RUNS"])
        open(os.environ["RUNS"], "w")
        def work(tasks):
            for task in tasks:
                torch.manual_seed(task)
                train()
        for tasks in ([1], [2, 3]) if second else ([3, 1], [2]):
            worker = multiprocessing.get_context("fork").Process(target=work, args=[tasks])
            worker.start()
            worker.join()
    """
    verdict, outcome = checked(program)
    assert (outcome, verdict["steps_compared"]) == ((0, None), 9) and "differently" in verdict[
        "summary"
    ]


def test_another_model_at_a_known_position_is_no_resume(command, tmp_path):  # noqa: F811
    traced(tmp_path, 3)
    next(iter((loader := shuffled(Noisy(40))).steps(8)))
    with samestep.trace(tmp_path):
        next(iter(loader.steps(8))), torch.optim.SGD([torch.ones(1)]).step()
    same = command("diff", tmp_path, tmp_path)
    assert (same["processes"], same["steps_compared"]) == (2, 4)


def test_a_stage_that_only_evaluates_is_compared(checked):
    program = "train() if sys.argv[1:] else list(torch.utils.data.DataLoader([chance()]))"
    assert checked(program, "$0 $1 train && PYTHONHASHSEED=0 $0 $1")[1] == (1, "batch")


def test_lightnings_own_launcher(checked, monkeypatch):
    need("lightning")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    program = """
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layers = build()[0]
            def training_step(self, batch):
                return self.layers(batch).pow(3).mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
        ).fit(Model(), torch.utils.data.DataLoader(torch.randn(24, 4), 4))
    """
    verdict, outcome = checked(program)
    assert (outcome, verdict["processes"], verdict["steps_compared"]) == ((0, None), 2, 3), verdict


def test_diff_does_not_let_a_second_run_hide_the_first(command, tmp_path):  # noqa: F811
    for name, value in (("a", 1), ("b", 2)):
        traced(tmp_path / name, 2, value=value)
        traced(tmp_path / name, 2, value=0)
    assert command("diff", tmp_path / "a", tmp_path / "b")["cause"] == "value"
    verdict = command("diff", tmp_path / "a", traced(tmp_path / "c", 2, value=0))
    assert verdict["status"] == 2 and "2 separate runs" in verdict["summary"]


def test_diff_says_what_it_left_out(command, tmp_path):  # noqa: F811
    verdict = command("diff", traced(tmp_path / "a", 2), traced(tmp_path / "b", 5))
    assert verdict["status"] == 0 and "goes on for 3 steps more" in verdict["summary"]
    with pytest.raises(KeyboardInterrupt), samestep.trace(tmp_path / "c"):
        torch.optim.SGD([torch.ones(1)]).step()
        raise KeyboardInterrupt
    assert "has no end" in command("diff", tmp_path / "c", tmp_path / "c")["summary"]


def test_a_released_trace_that_steps_stopped_has_ended(command, tmp_path):  # noqa: F811
    lines = (FROZEN / "trace/rank-0.0.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "rank-0.0.jsonl").write_text("".join(lines[:-1]))
    assert command("diff", tmp_path, FROZEN / "trace")["status"] == 2
    (tmp_path / "stopped-0").touch()
    assert command("diff", tmp_path, FROZEN / "trace")["status"] == 0


def test_a_cpp_program_is_covered_too(command):  # noqa: F811
    verdict = command("check", "--", BUILD / "tests/cpp/soak_trainer", "{run}", 0, 1)
    assert (verdict["status"], verdict["steps_compared"]) == (0, 3), verdict
    assert "buffers after each step and at the end" in verdict["summary"]
    assert " 0 buffers" not in verdict["summary"]


COMPILED = """
    import json
    from torch._dynamo.backends.common import aot_autograd
    graphs = []
    def fused(graph, phase):
        # Stands for a compiler: what it does to a result is done by no op that a trace could see.
        graphs.append(graph.code)
        racy = phase == sys.argv[1] and ("tanh" in graph.code)
        def run(*inputs):
            results = graph(*inputs)
            next(r for r in results if r is not None).detach().numpy()[...] += chance() * racy
            return results
        return run
    backend = aot_autograd(
        fw_compiler=lambda g, _: fused(g, "forward"), bw_compiler=lambda g, _: fused(g, "backward")
    )
    model, optimizer = build()
    @torch.compile(backend=backend)
    def steady(x):
        return model[0](x).sin()
    @torch.compile(backend=backend)
    def shaky(x):
        return x.tanh() * 2
    update = torch.compile(optimizer.step, backend=backend)
    for _ in range(2):
        shaky(steady(torch.randn(8, 4))).square().sum().backward()
        update()
        with open(os.environ["RUNS"], "a") as file:
            print(json.dumps(graphs), file=file)
"""


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_compiled_region_is_named_and_stays_as_it_was(checked, phase, tmp_path):
    verdict, outcome = checked(COMPILED, f"$0 $1 {phase}")
    assert (outcome, verdict["phase"]) == ((1, "op"), phase), verdict
    assert verdict["op"] == verdict["region"] == "compiled region 1/0 (shaky)"
    file, line = verdict["source"].rsplit(":", 1)
    assert "def shaky" in Path(file).read_text().splitlines()[int(line)]
    if phase == "forward":
        # The op-level runs stop within their first step, so one more goes to the end.
        flags = ["--", "env", "SAMESTEP_TRACE_OPS_FROM=0", sys.executable, file, "none"]
        run(sys.executable, "-m", "samestep", "check", *flags)
        run(sys.executable, file, "none")
        lines = (tmp_path / "runs").read_text().splitlines()
        assert len(set(lines[1::2])) == 1 and len(json.loads(lines[-1])) >= 5


@pytest.mark.slow
def test_an_op_inside_a_region_of_the_default_compiler_is_named_with_it(checked):
    program = """
        @torch.library.custom_op("planted::racy", mutates_args=())
        def racy(x: torch.Tensor) -> torch.Tensor:
            return x + chance()
        racy.register_fake(torch.empty_like)
        model, optimizer = build()
        @torch.compile
        def forward(x):
            return model[0](racy(x.cos())).sum()
        forward(torch.ones(2, 4)).backward()
        optimizer.step()
    """
    verdict, outcome = checked(program)
    assert (outcome, verdict["op"]) == ((1, "op"), "planted::racy"), verdict
    assert (
        verdict["region"] == "compiled region 0/0 (forward)"
        and verdict["region"] in verdict["summary"]
    )
