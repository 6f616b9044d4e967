"""The Checkpointer on a disk: resuming, rotation, failures, and real signals."""

import errno
import logging
import multiprocessing
import os
import pty
import re
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import reference
import samestep
import sharding
from ranks import ranks
from samestep._train.checkpoint.places import OnDisk
from sharding import assert_same, loader_of, loss_of, net, shard, whole
from support import (
    BUILD,
    ROOT,
    each_check,
    gathered,
    loud,
    on_ranks,
    rank,
    run,
    slowly,
    told,
    torchrun,
)

row = pytest.mark.row
LONG_RUN = [sys.executable, Path(__file__).parents[1] / "programs/long_run.py"]


class Stop(Exception):
    pass


def train(folder, stop=None, sharded=False, **options):
    """Two epochs of four steps, or an exception in step `stop`. Returns the weights."""
    model, loader = shard(net()) if sharded else net(), loader_of()
    optimizer, reducer = torch.optim.AdamW(model.parameters()), samestep.GradientReducer(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    with samestep.Checkpointer(folder, objects, **{"every": 2, **options}) as checkpointer:
        while loader.epoch < 2:
            for step in loader.steps(10, interleaved=sharded):
                reducer.backward(step, partial(loss_of, model))
                if checkpointer.steps + 1 == stop:
                    raise Stop
                optimizer.step()
                checkpointer.step()
            scheduler.step()
    assert checkpointer.steps == 8
    return whole(model.state_dict())


def stopped(folder, stop, **options):
    with pytest.raises(Stop):
        train(folder, stop, **options)


def steps_in(folder):
    return sorted(int(file.stem[5:]) for file in Path(folder).glob("step-*.samestep"))


@pytest.mark.parametrize("stop", range(1, 9))
def test_a_run_that_fails_in_any_step_goes_on_by_itself(stop, tmp_path):
    stopped(tmp_path / "run", stop)
    assert steps_in(tmp_path / "run") == [2, 4, 6][: (stop - 1) // 2]
    assert_same(train(tmp_path / "run"), train(tmp_path / "whole"))


def test_it_logs_digests_and_verifies_a_resume(tmp_path, caplog):
    caplog.set_level(logging.INFO, "samestep")
    stopped(tmp_path, 7, every=5)
    train(tmp_path, every=5)
    saved, resumed, verified, last = caplog.messages
    file, digest = re.fullmatch(
        r"samestep: saved (\S+) \(\d+ kB, weights (\w{16})\)", saved
    ).groups()
    assert resumed == f"samestep: resumed from {file} (weights {digest})"
    assert "the 2 steps" in verified and "step-000000008" in last and digest not in last


def test_the_digest_is_a_sum_over_the_elements(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("samestep"), "propagate", False)
    model, total = nn.Linear(3, 2).bfloat16(), 0
    with samestep.Checkpointer(tmp_path, {"net": model}) as checkpointer:
        checkpointer.step()
    for name, tensor in model.state_dict().items():
        first = reference.hash_bytes(f"objects/net/{name}".encode())
        for i, bits in enumerate(tensor.view(torch.uint16).flatten().tolist()):
            total += reference.word(bits, first + i)
    assert f"weights {total % 2**64:016x}" in capsys.readouterr().err


def test_the_copy_is_made_before_training_goes_on(tmp_path, monkeypatch):
    model, may_write, stock = nn.Linear(50, 50), threading.Event(), OnDisk.write
    monkeypatch.setattr(OnDisk, "write", lambda *args: may_write.wait() and stock(*args))
    model.tied, before = model.weight, whole(model.state_dict())
    with samestep.Checkpointer(tmp_path, {"model": model}, every=1) as checkpointer:
        checkpointer.step()
        nn.init.zeros_(model.weight)
        assert steps_in(tmp_path) == []
        may_write.set()
    samestep.load_checkpoint(tmp_path / "step-000000001.samestep", model=model)
    assert_same(whole(model.state_dict()), {**before, "tied": before["weight"]})


@pytest.mark.parametrize(("keep", "left"), [(1, [8]), (3, [6, 7, 8]), (None, list(range(1, 9)))])
def test_only_its_own_old_files_go(keep, left, tmp_path):
    others = ["notes.txt", "step-1.samestep", "step-000000001.samestep.bak", os.fsdecode(b"\xff")]
    for name in (*others, "step-000000000.samestep.journal", "step-000000099.samestep.partial"):
        (tmp_path / name).touch()
    (tmp_path / "step-000000000.samestep.shards").mkdir()
    train(tmp_path, every=1, keep=keep)
    own = {f"step-{n:09}.samestep{end}" for n in left for end in ("", ".journal")}
    own -= {"step-000000008.samestep.journal"}
    assert set(os.listdir(tmp_path)) == {*others, *own, "step-000000099.samestep.partial"}


def test_by_time(tmp_path):
    objects, every = {"model": nn.Linear(1, 1)}, timedelta(seconds=1)
    with samestep.Checkpointer(tmp_path / "a", objects, every) as checkpointer:
        time.sleep(1.1)
        checkpointer.step()
        checkpointer.step()
        checkpointer.step()
    assert steps_in(tmp_path / "a") == [1, 3]


@row("a damaged newest checkpoint")
def test_damaged_checkpoints_are_passed_over_and_never_replace_a_whole_one(tmp_path):
    stopped(folder := tmp_path / "run", 8, keep=None)
    for steps in (4, 6):
        os.truncate(folder / f"step-{steps:09}.samestep", 100)
    with loud("2 checkpoints are passed over.*step-000000006.samestep is damaged"):
        weights = train(folder, every=100, keep=2)
    assert_same(weights, train(tmp_path / "whole"))
    assert steps_in(folder) == [2, 4, 6, 8]


def test_it_does_not_start_anew_over_a_run_that_it_cannot_resume(tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    stopped(tmp_path, 3)
    with pytest.raises(ValueError, match="leaves out the saved"):
        objects = {"optimizer": torch.optim.AdamW(net().parameters()), "loader": loader_of()}
        samestep.Checkpointer(tmp_path, objects).__enter__()
    os.truncate(tmp_path / "step-000000002.samestep", 100)
    with pytest.raises(ValueError, match="no checkpoint in the folder is whole"):
        train(tmp_path)
    assert steps_in(tmp_path) == [2] and signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (("run", {"best": 0.5}), TypeError, "could not restore best, which is a float"),
        (("run", [nn.ReLU()]), TypeError, "objects must be a dict"),
        (("run", {}, 0), ValueError, "every must be from 1"),
        (("run", {}, 2.5), TypeError, "every must be an integer"),
        (("run", {}, timedelta(0)), ValueError, "every must be above 0"),
        (("run", {}, 1, 0), ValueError, "keep must be from 1"),
        ((Path("s3://bucket/run"), {}), ValueError, "pass a URL as a str"),
        (("nothing://bucket/run", {}), ValueError, "A URL needs fsspec"),
        (("/dev/null/run", {}), NotADirectoryError, "cannot write"),
    ],
)
def test_bad_arguments(arguments, error, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=words), samestep.Checkpointer(*arguments):
        pass
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("stop", range(1, 8))
@pytest.mark.parametrize("how", ["epochs", "across epochs", "lanes"])
def test_a_step_that_the_loop_takes_and_leaves_is_not_lost(stop, how, tmp_path):
    def batches(folder, stop):
        model, loader, seen = net(), sharding.lanes_of() if how == "lanes" else loader_of(), []
        reducer, size = samestep.GradientReducer(model), 24 if how == "lanes" else 10
        with samestep.Checkpointer(folder, {"loader": loader}) as checkpointer:
            while True:
                for step in loader.steps(size, across_epochs=how == "across epochs"):
                    if checkpointer.steps == stop:
                        return seen
                    reducer.backward(step, partial(loss_of, model))
                    seen.append([batch.tolist() for batch in step.batches])
                    checkpointer.step()

    assert batches(tmp_path, stop) + batches(tmp_path, 9) == batches(tmp_path / "whole", 9)


def test_a_save_by_hand_counts_the_step_that_has_been_trained(tmp_path):
    reducer, loader = samestep.GradientReducer(model := net()), loader_of()
    objects = {"model": model, "loader": loader}
    with samestep.Checkpointer(tmp_path, objects, keep=None) as checkpointer:
        for number, step in enumerate(loader.steps(10), 1):
            reducer.backward(step, partial(loss_of, model))
            if number == 2:
                checkpointer.save()
            if number < 4:
                checkpointer.step()
    assert steps_in(tmp_path) == [2, 4]


def test_a_save_that_has_failed_is_made_up_for_at_the_end(tmp_path):
    (blocker := tmp_path / "step-000000001.samestep.partial").mkdir()
    with samestep.Checkpointer(tmp_path, {"model": net()}) as checkpointer:
        checkpointer.step()
        with pytest.raises(IsADirectoryError):
            checkpointer.save()
        blocker.rmdir()
    assert steps_in(tmp_path) == [1]


def test_a_checkpoint_of_a_later_release_is_not_passed_over(tmp_path):
    stopped(tmp_path, 5)
    (tmp_path / "step-000000004.samestep").write_bytes(b"SAMESTEP" + (9).to_bytes(8, "little"))
    with pytest.raises(ValueError, match="has version 9"):
        train(tmp_path)


def test_a_forked_child_still_ends_at_sigterm(tmp_path):
    forking = multiprocessing.get_context("fork")
    with samestep.Checkpointer(tmp_path, {}):
        started = forking.Event()
        (child := forking.Process(target=lambda: (started.set(), time.sleep(20)))).start()
        started.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_calls_at_the_wrong_time(tmp_path):
    checkpointer, model = samestep.Checkpointer(tmp_path, {}), net()
    with pytest.raises(RuntimeError, match="only inside its with block"):
        checkpointer.step()
    with checkpointer, pytest.raises(RuntimeError, match="step is under way"):
        step = next(iter(loader_of().steps(2)))
        samestep.GradientReducer(model).backward(step, lambda batch: checkpointer.step())


def test_a_long_save_shows_progress_only_on_a_terminal(tmp_path):
    program = """if True:
        import sys, time, torch, samestep
        from samestep._train.checkpoint.places import OnDisk
        stock = OnDisk.write
        OnDisk.write = lambda *args: (stock(*args), time.sleep(2))[0]
        with samestep.Checkpointer(sys.argv[1], {"model": torch.nn.Linear(999, 999)}) as run:
            run.save()"""
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", program, tmp_path], stderr=theirs, check=True)
    shown = os.read(ours, 2**16).decode()
    os.close(ours), os.close(theirs)
    assert "\rsamestep: writing 4.0 MB of 4.0 MB for step-000000000.samestep" in shown
    assert shown.endswith("\r\x1b[K")
    assert "writing" not in run(sys.executable, "-c", program, tmp_path).stderr


def check_plain_and_sharded_runs_take_over_from_each_other():
    folder = Path(os.environ["FOLDER"])
    with told() as lines:
        expected = train(folder / "whole", every=1)
        digests = {line[-17:] for line in lines}
        stopped(folder / "run", 4, sharded=True, every=1)
        stopped(folder / "run", 6, every=1)
        assert_same(train(folder / "run", sharded=True, every=1, keep=1), expected)
    if rank() == 0:
        assert {line[-17:] for line in lines if "weights" in line} == digests and len(digests) == 8
        last = "step-000000008.samestep"
        assert sorted(os.listdir(folder / "run")) == [last, f"{last}.shards"]


def check_a_missing_shard_is_passed_over():
    folder = Path(os.environ["FOLDER"])
    stopped(folder / "run", 5, sharded=True)
    gathered(0)
    if rank() == 0:
        next(folder.glob("run/step-000000004.samestep.shards/1-*")).unlink()
    gathered(0)
    with loud("passed over.*is missing"):
        weights = train(folder / "run", sharded=True)
    assert_same(weights, train(folder / "whole"))


def check_a_failed_write_raises_on_all_ranks():
    for sharded, blocked in (False, "partial"), (True, "shards/1.partial"):
        folder = Path(os.environ["FOLDER"], str(sharded))
        (folder / f"step-000000002.samestep.{blocked}").mkdir(parents=True, exist_ok=True)
        with pytest.raises(OSError, match="cannot write") as caught:
            train(folder, sharded=sharded, every=1, keep=1)
        assert caught.value.errno == errno.EISDIR and steps_in(folder) == [1]


def check_no_rank_waits_for_another_in_a_step():
    store = sharding.mesh_of().get_group().get_group_store()
    with samestep.Checkpointer(os.environ["FOLDER"], {"model": net()}) as checkpointer:
        # Rank 1 gets to its first call only after rank 0 has returned from it.
        if rank() == 1:
            store.wait(["returned"], timedelta(seconds=60))
        checkpointer.step()
        store.set("returned", "")


def check_a_slow_last_write_and_a_signal_during_it():
    """The write outlasts the group's timeout, and only rank 0 gets the signal."""
    samestep.prepare(device="cpu", timeout=4)
    stock = OnDisk.write

    def write(*args):
        time.sleep(6)
        os.kill(os.getpid(), signal.SIGUSR1)
        return stock(*args)

    OnDisk.write, folder = write, os.environ["FOLDER"]
    with pytest.raises(SystemExit, match="138"), samestep.Checkpointer(folder, {}) as checkpointer:
        checkpointer.step()
    assert steps_in(folder) == [1]


def check_ranks_follow_the_first_one_s_clock():
    folder, every = os.environ["FOLDER"], timedelta(seconds=2)
    with samestep.Checkpointer(folder, {"model": shard(net())}, every) as checkpointer:
        time.sleep(2.1 * (rank() == 0))
        for _ in range(4):
            checkpointer.step()
    assert steps_in(folder) == [2, 4]
    with pytest.raises(ValueError, match="ranks must agree on every"):
        samestep.Checkpointer(folder, {}, 1 + rank()).__enter__()


@each_check(
    {
        2: [
            check_a_missing_shard_is_passed_over,
            check_a_failed_write_raises_on_all_ranks,
            check_ranks_follow_the_first_one_s_clock,
        ],
        3: [check_plain_and_sharded_runs_take_over_from_each_other],
    }
)
def test_on_ranks(ranks, check, backend, tmp_path):
    on_ranks(ranks, check, tmp_path)


@pytest.mark.parametrize(
    "check",
    [
        check_no_rank_waits_for_another_in_a_step,
        slowly(check_a_slow_last_write_and_a_signal_during_it),
    ],
)
def test_waiting(check, tmp_path):
    on_ranks(2, check, tmp_path)


def result_of(*command):
    (result,) = set(re.findall("^result .*", run(*command).stdout, re.M))
    return result


def read_until(process, words):
    lines = []
    while not lines or words not in lines[-1]:
        lines.append(process.stdout.readline())
        assert lines[-1], lines
    return "".join(lines)


@row("a pre-emption signal that reaches only one rank")
@pytest.mark.parametrize(
    ("language", "flags", "number"),
    [
        ("cpp", [], signal.SIGUSR1),
        ("python", ["fsdp", "workers"], signal.SIGTERM),
        slowly("cpp", [], signal.SIGTERM),
        slowly("python", ["workers"], signal.SIGUSR1),
    ],
)
@pytest.mark.parametrize("reached", [[1], slowly([2, 0, 1])])
def test_a_signal_gives_one_checkpoint_and_loses_no_step(
    language, flags, number, reached, tmp_path, new_processes
):
    program = LONG_RUN if language == "python" else [BUILD / "tests/cpp/long_run"]
    with ranks([*program, tmp_path / "run", 5, 1000, "slow", *flags], 3) as processes:
        output = read_until(processes[1], "step 2 ")
        for one in reached:
            # A scheduler signals a rank's workers too.
            os.killpg(processes[one].pid, number)
            time.sleep(0.2)
        output += "".join(process.stdout.read() for process in processes)
        assert [process.wait() for process in processes] == [128 + number] * 3
    assert steps_in(tmp_path / "run") == [max(map(int, re.findall(r"step (\d+)", output)))]
    assert result_of(*program, tmp_path / "run", 5, 1000) == result_of(*program, tmp_path, 5, 1000)


@pytest.mark.parametrize("target", ["torchrun", slowly("a rank")])
def test_a_signal_under_torchrun(target, tmp_path, new_processes):
    command = [*torchrun(2), LONG_RUN[1], tmp_path / "run", 5, 1000, "slow", "workers"]
    with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, text=True) as process:
        output = read_until(process, "step 2 rank 1")
        os.kill(process.pid if target == "torchrun" else int(output.split()[-1]), signal.SIGTERM)
        output += process.stdout.read()
    assert steps_in(tmp_path / "run") == [max(map(int, re.findall(r"step (\d+)", output)))]
    assert result_of(*LONG_RUN, tmp_path / "run", 5, 9) == result_of(*LONG_RUN, tmp_path, 5, 9)


def test_the_slurm_script_requeues_only_after_a_signal(tmp_path):
    """Stand-ins for Slurm's commands note what the script asks of them."""
    for name, body in ("srun", 'echo srun "$@"; exit $STATUS'), ("scontrol", 'echo scontrol "$@"'):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "a",
    }
    for status, requeued in (0, False), (1, False), (138, True), (143, True):
        script = "bash", ROOT / "examples/slurm/requeue.sbatch", "train.py", "a b; c"
        outcome = run(*script, status=0 if requeued else status, STATUS=str(status), **job)
        assert "train.py a b; c" in outcome.stdout
        assert ("scontrol requeue 7" in outcome.stdout) == requeued
