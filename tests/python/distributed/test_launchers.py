"""Real launchers on loopback, and what ranks check when they meet."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import samestep
from ranks import free_port, kill, ranks
from samestep._native import ops
from support import BUILD, each_check, on_ranks, rank, run

row = pytest.mark.row
PROGRAM = """
import os, pathlib, sys, torch, samestep
loader = samestep.prepare(torch.utils.data.DataLoader(range(8), 2), device="cpu", timeout=60)
once = pathlib.Path(sys.argv[1])
if os.environ.get("RANK") == "1" and not once.exists():
    once.touch()
    os._exit(1)
seen = torch.cat([loader.gather_for_metrics(batch) for batch in loader]).tolist()
# One write, which another rank's output cannot split.
os.write(1, f"saw {seen}\\n".encode())
"""
SAW = f"saw {list(range(8))}"


@pytest.mark.slow
def test_two_agents_regroup_after_one_has_lost_its_rank(tmp_path):
    # Rank 0 does not notice the failure, so its agent restarts it without counting that.
    program = PROGRAM.replace("# One", "if not restarted: time.sleep(300)\n# One").replace(
        "loader = ", "import time\nrestarted = os.path.exists(sys.argv[1])\nloader = "
    )
    (tmp_path / "program.py").write_text(program)
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"),
        *("--local-addr=127.0.0.1", tmp_path / "program.py", tmp_path / "died"),
    ]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    agents = [subprocess.Popen(command, **options) for _ in range(2)]
    try:
        outputs = [agent.communicate(timeout=240)[0] for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
        kill(agents)
    assert [SAW in output for output in outputs] == [True, True]
    assert (tmp_path / "died").exists()


def test_mpirun_starts_ranks_of_both_languages(tmp_path):
    if not shutil.which("mpirun") and not os.environ.get("CI"):
        pytest.skip("Open MPI is not installed")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--host", "localhost:2", "-n", 2]
    mpirun += ["--mca", "oob_tcp_if_include", "lo", "-x", f"MASTER_PORT={free_port()}"]
    assert run(*mpirun, sys.executable, "-c", PROGRAM, tmp_path).stdout.count(SAW) == 2
    trainer = BUILD / "tests/cpp/soak_trainer"
    for name in "ab":
        (tmp_path / name).mkdir()
    alone = run(trainer, tmp_path / "a", 0, 1).stdout.splitlines()[-1]
    assert run(*mpirun, trainer, tmp_path / "b", 0, 1).stdout.count(alone) == 2


def test_a_port_in_use_is_the_first_line_of_its_error(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        variables = {"WORLD_SIZE": 2, "RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(RuntimeError, match=f"^prepare: port {port} is in use.*MASTER_PORT"):
            samestep.prepare(DataLoader(range(4)), device="cpu", timeout=5)
    assert not torch.distributed.is_initialized()


#: Rank 0's server lives as long as one of these does, and the next check needs it too.
places = []


def check_ranks_that_share_a_gpu():
    places.append(ops._meet("test", f"GPU {rank()}", 60000))
    with pytest.raises(ValueError, match="a GPU of its own; got ranks 0 and 2 on GPU 0"):
        places.append(ops._meet("test", f"GPU {rank() % 2}", 60000))
    places.append(ops._meet("test", "", 60000))
    assert places[0].store()[3] != places[1].store()[3]


def check_an_interface_that_gloo_cannot_use():
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    with pytest.raises(RuntimeError, match=r"need Gloo, even on GPUs.*GLOO_SOCKET_IFNAME"):
        samestep.prepare(DataLoader(range(4)), device="cpu", timeout=60)


@each_check(
    {3: [check_ranks_that_share_a_gpu, check_an_interface_that_gloo_cannot_use]}, backends=["gloo"]
)
def test_what_ranks_are_told_when_they_meet(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)


def check_rank_0_leaving_at_once():
    # All ranks share a core, on which rank 0 goes first.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    os.nice(5 if rank() else 0)
    ops._meet("test", "", 60000)
    os.sched_setaffinity(0, cores)


def test_all_ranks_have_met_when_rank_0_goes_on():
    on_ranks(4, check_rank_0_leaving_at_once)


HARDWARE = """
import os
os.environ["ATEN_CPU_CAPABILITY"] = "default" if os.environ["RANK"] == "1" else "avx2"
import torch, samestep
from support import each_check, loud
reducer = samestep.GradientReducer(model := torch.nn.Linear(1, 1))
loader = samestep.prepare(torch.utils.data.DataLoader(torch.ones(8, 1), 2), device="cpu")
for step in loader.steps(4):
    reducer.backward(step, lambda batch: model(batch).sum())
reducer = samestep.GradientReducer(model := torch.nn.Linear(1, 1))
with loud("rank 0 computes on .* with AVX2, and rank 1 on .* with (DEFAULT|NO AVX)"):
    for step in loader.steps(4):
        reducer.backward(step, lambda batch: model(batch).lgamma().sum())
"""


@row("ranks on different models of GPU or CPU")
@pytest.mark.skipif("avx2" not in Path("/proc/cpuinfo").read_text(), reason="it needs AVX2")
def test_ranks_compare_their_hardware():
    with ranks([sys.executable, "-c", HARDWARE], 2) as processes:
        assert [process.wait(120) for process in processes] == [0, 0]
