"""Runs the tests' Python programs in forks of a process that has imported torch and the frameworks.

Those imports take up to ten seconds, and the tests start a thousand programs. conftest.py starts
this server, and sitecustomize.py makes each new `python` hand its command line, variables, folder
and open files to it. That `python` is then a proxy, which passes signals on and ends with the fork.
"""

import atexit
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types
from contextlib import suppress

MODULES = (
    *("torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.fsdp"),
    *("torch.distributed.run", "torch.distributed.checkpoint", "datasets", "lightning", "peft"),
    *("transformers.trainer", "transformers.models.llama.modeling_llama"),
    *("transformers.models.gpt2.modeling_gpt2", "trl.trainer.sft_trainer"),
)


def await_request(listener):
    """Returns a connection, in a fork of its own. The server ends when its input does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, 0], [], [])[0]:
        connection = listener.accept()[0]
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def watch(connection, program):
    """Tells the proxy the program's id and its status, and kills it if the proxy goes first."""

    def kill_with_the_proxy():
        with suppress(OSError):
            connection.recv(1)
        with suppress(ProcessLookupError):
            os.killpg(program, signal.SIGKILL)

    threading.Thread(target=kill_with_the_proxy, daemon=True).start()
    with suppress(OSError):
        connection.send(marshal.dumps(program))
        connection.send(marshal.dumps(os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])))
    os._exit(0)


def take_over(request, files):
    """Makes this fork look like the proxy, and like a process that has just started."""
    os.setsid()
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, max(request["files"] + files) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(moved, request["files"], strict=True):
        os.dup2(file, number)
        os.close(file)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["variables"])
    sys.path[:], sys.orig_argv = request["path"], request["command"]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch = sys.modules["torch"]
    torch.seed()
    importlib.import_module("numpy.random").seed()
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    # `samestep check` puts a sitecustomize of its own first on the path.
    sys.modules.pop("sitecustomize", None)
    sys.is_a_fork_of_the_server = True
    importlib.import_module("sitecustomize")


def run(first, *rest):
    if first == "-u":
        sys.stdout.reconfigure(line_buffering=True)
        return run(*rest)
    sys.modules["fork_server"], main = sys.modules["__main__"], types.ModuleType("__main__")
    sys.modules["__main__"] = main
    if first == "-m":
        sys.argv[:], sys.path[:0] = rest, [os.getcwd()]
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv[:], sys.path[:0] = [first, *rest[1:]], [""]
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(first)
        sys.argv[:], sys.path[:0] = [first, *rest], [os.path.dirname(os.path.realpath(first))]
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


def status_of(command):
    try:
        run(*command)
    except SystemExit as error:
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def end(status):
    """Ends as Python does, but for unloading all those modules, which takes a second."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def serve(listener):
    # Many runs of pytest start no program, so the imports wait for the first.
    if listener not in select.select([listener, 0], [], [])[0]:
        return
    # The collector would go through all that is imported, again and again, and once more at exit.
    gc.disable()
    for name in MODULES:
        with suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    connection = await_request(listener)
    message, files, *_ = socket.recv_fds(connection, 2**20, 200)
    if program := os.fork():
        for file in files:
            os.close(file)
        watch(connection, program)
    connection.close()
    take_over(request := marshal.loads(message), files)
    end(status_of(request["command"][1:]))


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
