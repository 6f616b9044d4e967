"""Python runs this at the start of each program that a test starts; see conftest.py's PYTHONPATH.

It hands the program to fork_server.py, unless a fork could behave differently from a new process.
A test that is about starting up sets SAMESTEP_TEST_SERVERS to "".
"""

import gc
import os
import sys

#: The variables that Python, torch or a framework reads when it is loaded.
READ_EARLY = ("PYTHON", "LD_", "ATEN_", "MKL_", "ONEDNN_", "CUDA", "CUBLAS", "TORCH_", "HF_", "TMP")


def start_up_settings(variables):
    own = {**variables, "PYTHONPATH": ""}
    early = (pair for pair in own.items() if pair[0].startswith(READ_EARLY))
    return repr(
        [sys.executable, *sorted(pair for pair in early if pair != ("PYTHONHASHSEED", "0"))]
    )


def be_a_proxy(address):
    import marshal
    import signal
    import socket
    from contextlib import suppress

    files = [int(name) for name in os.listdir("/proc/self/fd")]
    files = [file for file in files if os.path.exists(f"/proc/self/fd/{file}")]
    request = {"command": sys.orig_argv, "variables": dict(os.environ), "files": files}
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    message = marshal.dumps({**request, "folder": os.getcwd(), "path": sys.path})
    socket.send_fds(server, [message], files)
    program = marshal.loads(server.recv(64))

    def pass_on(number, frame):
        with suppress(ProcessLookupError):
            os.kill(program, number)

    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, pass_on)
    if (status := marshal.loads(server.recv(64))) < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def can_be_served():
    first = next((word for word in sys.orig_argv[1:] if word != "-u"), "-")
    return (
        not hasattr(sys, "is_a_fork_of_the_server")
        and os.environ.get("SAMESTEP_TEST_SETTINGS") == start_up_settings(os.environ)
        and (first in ("-c", "-m") or not first.startswith("-"))
    )


if (servers := os.environ.get("SAMESTEP_TEST_SERVERS", "").split(":")) != [""] and can_be_served():
    # Each server has its number as its seed for hashing strings, so that programs differ in that.
    be_a_proxy(servers[0 if "PYTHONHASHSEED" in os.environ else os.getpid() % len(servers)])

# Otherwise the collector goes through every object again and again while torch is imported. Such
# full collections are put off. Young cycles are freed as usual.
young, middle, _ = gc.get_threshold()
gc.set_threshold(young, middle, 10_000)
