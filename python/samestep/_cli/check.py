"""samestep check: starts a command twice under a trace, and narrows down where the runs part."""

import fcntl
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from samestep._cli.verdict import DIFFERENT, EQUAL, NO_VERDICT, Verdict, compare

#: With these causes, a step-level trace shows only an effect. Finding the op takes an op-level one.
_NEED_OPS = ("value", "gradients", "weights", "buffers", "generator")
#: These causes may come from iterating over a set of strings, which differs between processes.
_MAY_BE_HASHING = ("batch", "initial_weights")
#: Ops are recorded from this many steps before the difference, because an op that differs only at
#: times may do so at an earlier step in the next two runs.
_LOOK_BACK = 100
#: How long a process that outlives the command may go without adding to its trace, in seconds.
_PATIENCE = 30


class _NoVerdictError(Exception):
    """A run gave no trace to compare. The text is the reason, to be set into a sentence."""


def _say(message: str) -> None:
    print(f"samestep check: {message}", file=sys.stderr, flush=True)


def _is_being_written(file: Path) -> bool:
    """Whether a trace has no end yet, and a process still holds the lock on it."""
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - 200))
        if b'"kind":"end"' in stream.read():
            return False
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _wait_for_traces(folder: Path) -> None:
    """Waits for the traced processes that outlive the command, as Lightning's other ranks may."""
    sizes: list[int] = []
    since = time.monotonic()
    while running := [file for file in sorted(folder.glob("*.jsonl")) if _is_being_written(file)]:
        if sizes != (sizes := [file.stat().st_size for file in running]):
            since = time.monotonic()
        if time.monotonic() - since > _PATIENCE:
            raise _NoVerdictError(
                f"a process that uses torch was still running {_PATIENCE} seconds after the "
                "command and its own last step. Have the command wait for the processes it starts"
            )
        time.sleep(0.05)


def _wait(process: subprocess.Popen[bytes], traces: Path) -> int:
    """Returns the command's exit status, and leaves none of its processes behind.

    The command has a session of its own, so that all its processes can be stopped together. The
    terminal's Ctrl-C does not reach it there, so Ctrl-C and SIGTERM are passed on as SIGINT.
    """
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if process.wait() == 0:
            _wait_for_traces(traces)
        return process.returncode
    except KeyboardInterrupt:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        raise _NoVerdictError("it was interrupted") from None
    finally:
        signal.signal(signal.SIGTERM, before)
        # Kill what is left, since a run that is stopped early leaves its loader's workers behind.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class _Runner:
    """Starts the command's runs, each with a trace and a `{run}` folder of its own."""

    def __init__(self, command: list[str], folder: Path) -> None:
        self._command, self._folder, self._runs = command, folder, 0

    def _run(self, purpose: str, variables: dict[str, str]) -> Path:
        """Makes one run with these extra environment variables, and returns its trace's folder."""
        self._runs += 1
        trace, fresh = (self._folder / f"{name}-{self._runs}" for name in ("trace", "run"))
        fresh.mkdir()
        command = [word.replace("{run}", str(fresh)) for word in self._command]
        paths = [str(Path(__file__).parent / "inject"), os.environ.get("PYTHONPATH")]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SAMESTEP_TRACE")}
        environment.update(variables, SAMESTEP_TRACE=str(trace))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        _say(f"run {self._runs}, {purpose}")
        try:
            # Its output goes to stderr, so that stdout holds only the verdict.
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True
            )
        except OSError as error:
            raise _NoVerdictError(f"{command[0]} cannot be started: {error.strerror}") from None
        if status := _wait(process, trace):
            line = shlex.join(command)
            raise _NoVerdictError(f"run {self._runs} of `{line}` failed with status {status}")
        if not any(map(_has_a_step, trace.glob("*.jsonl"))):
            raise _NoVerdictError(
                f"nothing was traced in run {self._runs}. The command must reach optimizer.step(), "
                "in Python or in a C++ program that links samestep. If it resumed a finished run, "
                "put {run} in its output path, so that each run gets a fresh folder"
            )
        return trace

    def twice(self, purpose: str, steps: int | None, **variables: str) -> Verdict:
        """Makes two runs of at most `steps` steps, and compares their traces."""
        if steps is not None:
            variables["SAMESTEP_TRACE_STEPS"] = str(steps)
        return compare(self._run(purpose, variables), self._run(purpose, variables), rerun=True)


def _narrow(runner: _Runner, verdict: Verdict, steps: int | None) -> Verdict:
    """Makes two more runs, up to the step that differed, if they can tell more about the cause."""
    # If the command has several stages, an earlier one must not be stopped short of its output.
    staged = verdict.steps_compared > verdict.step + 1
    until = steps if staged else min(verdict.step + 1, steps or verdict.step + 1)
    if verdict.cause in _NEED_OPS:
        first = str(max(0, verdict.step - _LOOK_BACK))
        purpose = f"at op level, up to step {verdict.step}"
        deeper = runner.twice(purpose, until, SAMESTEP_TRACE_OPS_FROM=first)
        # A generator or a buffer that differs says more than anything but the op that is at fault.
        better = deeper.op or verdict.cause != "generator"
        better = deeper.cause == "op" if verdict.cause == "buffers" else better
        if deeper.status == DIFFERENT and better:
            verdict = deeper
        elif deeper.status == EQUAL:
            rare = "Two more runs agreed, so the fault is rare: suspect a race, or the hardware."
            verdict.advice.insert(0, rare)
        verdict.advice = [line for line in verdict.advice if not line.startswith("Trace at op")]
    elif (
        verdict.cause in _MAY_BE_HASHING
        and os.environ.get("PYTHONHASHSEED", "") in ("", "random")
        and runner.twice("with PYTHONHASHSEED=0", until, PYTHONHASHSEED="0").status == EQUAL
    ):
        verdict.advice = [
            "Two more runs agreed under PYTHONHASHSEED=0, so look for iteration over a set of "
            "strings, or for hash(). Use sorted().",
            *(advice for advice in verdict.advice if "PYTHONHASHSEED" not in advice),
        ]
    return verdict


def check(command: list[str], steps: int | None, folder: Path) -> Verdict:
    """Returns the verdict on two runs of `command`. Their traces go into `folder`."""
    _say("the command runs twice, and if the runs differ up to 4 times in all")
    runner = _Runner(command, folder)
    try:
        verdict = runner.twice("at step level", steps)
    except _NoVerdictError as reason:
        return Verdict(NO_VERDICT, f"No verdict: {reason}.")
    try:
        return _narrow(runner, verdict, steps) if verdict.status == DIFFERENT else verdict
    except _NoVerdictError as reason:
        _say(f"cannot narrow it down: {reason}")
        return verdict


def _has_a_step(file: Path) -> bool:
    with file.open(errors="replace") as lines:
        return any('"kind":"step"' in line for line in lines)
