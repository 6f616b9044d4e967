"""samestep check: starts a command twice under a trace, and narrows down where the runs part."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from samestep._cli.verdict import DIFFERENT, EQUAL, NO_VERDICT, Verdict, compare

#: With these causes, a step-level trace shows only an effect. Finding the op takes an op-level one.
_NEED_OPS = ("value", "gradients", "weights", "generator")
#: These causes may come from iterating over a set of strings, which differs between processes.
_MAY_BE_HASHING = ("batch", "initial_weights")
#: Ops are recorded from this many steps before the difference, because an op that differs only at
#: times may do so at an earlier step in the next two runs.
_LOOK_BACK = 100


class _NoVerdictError(Exception):
    """A run gave no trace to compare. The text is the reason, to be set into a sentence."""


def _say(message: str) -> None:
    print(f"samestep check: {message}", file=sys.stderr, flush=True)


def _wait(process: subprocess.Popen[bytes]) -> int:
    """Returns the command's exit status, and leaves none of its processes behind.

    The command has a session of its own, so that all its processes can be stopped together. The
    terminal's Ctrl-C does not reach it there, so Ctrl-C and SIGTERM are passed on as SIGINT.
    """
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return process.wait()
    except KeyboardInterrupt:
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
        if status := _wait(process):
            raise _NoVerdictError(
                f"run {self._runs} of `{shlex.join(command)}` failed with status {status}"
            )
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
    until = min(verdict.step + 1, steps or verdict.step + 1)
    if verdict.cause in _NEED_OPS:
        first = str(max(0, verdict.step - _LOOK_BACK))
        purpose = f"at op level, up to step {verdict.step}"
        deeper = runner.twice(purpose, until, SAMESTEP_TRACE_OPS_FROM=first)
        if deeper.status == DIFFERENT and (deeper.op or verdict.cause != "generator"):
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
