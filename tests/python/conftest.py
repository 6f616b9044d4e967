import os
import runpy
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).resolve().parents[2]
# Test modules import each other by their bare names, and so do the ranks that they start.
FOLDERS = [*dict.fromkeys(file.parent for file in sorted(Path(__file__).parent.rglob("test_*.py")))]
PATHS = [*map(str, FOLDERS), str(ROOT / "scripts")]
sys.path += PATHS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *PATHS]))
os.environ.update(GLOO_SOCKET_IFNAME="lo", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_OFFLINE="1")
# Albumentations would ask a remote host for its newest version. A false alarm is a fault, so the
# programs that tests start make samestep's warnings errors too; all of them begin with its name.
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", PYTHONWARNINGS="error:samestep")
# Tests run more threads than there are cores, so one that spins while it waits delays the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if "SAMESTEP_REQUIRE_GPU" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def start_fork_servers(cleanup, folder):
    """See fork_server.py. A server ends when its input is closed, so also if pytest is killed."""
    here, addresses = Path(__file__).parent, [f"{folder}/{number}" for number in range(2)]
    for number, address in enumerate(addresses):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen(64)
            command = [sys.executable, here / "fork_server.py", str(listener.fileno())]
            server = subprocess.Popen(
                command,
                env={**os.environ, "PYTHONHASHSEED": str(number)},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
            )
            cleanup.enter_context(server)
    settings = runpy.run_path(str(here / "sitecustomize.py"))["start_up_settings"](os.environ)
    os.environ.update(SAMESTEP_TEST_SERVERS=":".join(addresses), SAMESTEP_TEST_LATER=settings)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:This DataLoader will create")
    if not hasattr(config, "workerinput"):
        config.add_cleanup((cleanup := ExitStack()).close)
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="samestep-"))
        os.environ["HF_HOME"] = f"{folder}/hf"
        # CUDA does not survive a fork, and an import may start it.
        if "SAMESTEP_REQUIRE_GPU" not in os.environ:
            start_fork_servers(cleanup, folder)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            (pytest.fail if "SAMESTEP_REQUIRE_GPU" in os.environ else pytest.skip)(
                "there is no CUDA device"
            )


@pytest.fixture(params=[pytest.param("gloo", marks=pytest.mark.slow), "strict"])
def backend(request, monkeypatch):
    """Runs a test that calls on_ranks() over Gloo, and again under NCCL's rules."""
    if request.param == "strict":
        monkeypatch.setenv("SAMESTEP_TEST_STRICT", "1")
    return request.param


@pytest.fixture
def kind(request, monkeypatch):
    """The kind of device that the test's ranks have; see accelerator.py."""
    monkeypatch.setenv("SAMESTEP_TEST_DEVICE", request.param)
    if request.param == "sim":
        # Parts of torch take CUDA for the accelerator whenever they can see it.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return request.param


@pytest.fixture(autouse=True)
def _a_program_of_its_own():
    """Otherwise earlier tests would change its implicit seeds, and Lightning leaves a group."""
    import torch

    import samestep

    samestep.set_seed(0)
    with mock.patch.dict(os.environ):
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True, scope="session")
def _programs_are_forked():
    """This comes only now, since the processes of pytest-xdist must start as usual."""
    os.environ["SAMESTEP_TEST_SETTINGS"] = os.environ.get("SAMESTEP_TEST_LATER", "")


@pytest.fixture
def new_processes(monkeypatch):
    """For a test of what happens as a program starts, or of its processes themselves."""
    monkeypatch.setenv("SAMESTEP_TEST_SERVERS", "")
