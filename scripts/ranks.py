"""Starts a command as several ranks on this machine, with the variables that torchrun sets."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def kill(processes: Sequence[subprocess.Popen[str]]) -> None:
    """Sends SIGKILL to each rank and to its workers."""
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    for process in processes:
        process.wait()


@contextmanager
def ranks(
    command: Sequence[Any], count: int, variables: Mapping[str, str] | None = None, **options: Any
) -> Iterator[list[subprocess.Popen[str]]]:
    """Each rank's stdout is a pipe. No process outlives the block."""
    shared = {
        **os.environ,
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        **(variables or {}),
    }
    processes: list[subprocess.Popen[str]] = []
    try:
        for rank in range(count):
            processes.append(
                subprocess.Popen(
                    [str(word) for word in command],
                    env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdout=subprocess.PIPE,
                    text=True,
                    start_new_session=True,
                    **options,
                )
            )
        yield processes
    finally:
        kill(processes)
        for process in processes:
            for pipe in filter(None, (process.stdout, process.stderr)):
                pipe.close()
