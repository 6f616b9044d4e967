"""Starts ranks that have torchrun's variables.

    forked_ranks.py COUNT MODULE,MODULE SCRIPT ARGUMENT...
    forked_ranks.py COUNT MODULE,MODULE --function MODULE.FUNCTION

Imports take seconds, so the ranks are forked once torch and the modules are imported.
"""

import gc
import importlib
import os
import runpy
import signal
import sys

from ranks import free_port


def be_rank(rank, command):
    import numpy as np
    import torch

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    # Processes that were started apart have different random numbers.
    torch.seed()
    np.random.seed()
    # After a fork torch makes its thread pool anew, and two threads that get there at once crash.
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if "SAMESTEP_TEST_STRICT" in os.environ:
        importlib.import_module("strict").install()
    if "SAMESTEP_TEST_DEVICE" in os.environ:
        importlib.import_module("accelerator").start()
    if command[0] != "--function":
        sys.argv[:], sys.path[0] = command, os.path.dirname(command[0])
        runpy.run_path(command[0], run_name="__main__")
        return
    module, function = command[1].split(".")
    getattr(importlib.import_module(module), function)()
    # One write, which another rank's output cannot split.
    print("passed on a rank\n", end="", flush=True)


def main(count, modules, *command):
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # The collector would go through all that is imported, again and again, and once more at exit.
    gc.disable()
    for name in filter(
        None,
        ["torch._dynamo", "torch._inductor.config", "torch.distributed.fsdp", *modules.split(",")],
    ):
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    os.environ.update(WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, GROUP_RANK="0")
    os.environ["TORCHELASTIC_RUN_ID"] = "none"
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    children = set()
    for rank in range(int(count)):
        if (child := os.fork()) == 0:
            return be_rank(rank, command)
        children.add(child)
    while children:
        child, status = os.wait()
        children.remove(child)
        if status != 0:
            for other in children:
                os.kill(other, signal.SIGKILL)
            print(f"A rank ended with the status {status}.", file=sys.stderr, flush=True)
            os._exit(1)
    # Unloading torch takes a second, and this process has nothing to clean up.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
