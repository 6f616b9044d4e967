"""Trains one model in five ways. Exits with 0 only if samestep's four end with equal weights."""

import argparse
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ranks import ranks


class Result(NamedTuple):
    name: str
    ranks: str
    accuracy: float
    digest: str


def train(
    command: Sequence[str],
    count: int,
    kill: bool = False,
    variables: Mapping[str, str] | None = None,
) -> str:
    """Rank 0's output. With `kill`, all ranks get SIGKILL once two fifths of the steps are done."""
    output = ""
    with ranks(command, count, variables) as processes:
        for line in processes[0].stdout or ():
            output += line
            if sys.stderr.isatty():
                print(f"\r\x1b[K  {line.strip()}", end="", file=sys.stderr)
            done = re.match(r"step (\d+)/(\d+)", line)
            if kill and done and 5 * int(done[1]) >= 2 * int(done[2]):
                break
        else:
            if processes[0].wait() != 0 or any(process.wait() != 0 for process in processes):
                sys.exit(f"demo: the trainer failed on {count} ranks; its message is above.")
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr)
    return output


def result(name: str, count: str, output: str) -> Result:
    found = re.search(r"accuracy (\S+) digest (\w+)", output)
    if found is None:
        sys.exit(f"demo: the trainer gave no result:\n{output}")
    return Result(name, count, float(found[1]), found[2])


def report(results: Sequence[Result]) -> int:
    """Prints the table, and returns the exit status. The last row is only for comparison."""
    width = max(len(row.name) for row in results)
    print(f"\n{'run':<{width}}  ranks  accuracy  weight digest")
    for row in results:
        print(f"{row.name:<{width}}  {row.ranks:>5}  {row.accuracy:8.2%}  {row.digest}")
    equal = len({row.digest for row in results[:-1]}) == 1
    print("\nThe samestep runs end with", "the same weights." if equal else "DIFFERENT weights.")
    return 0 if equal else 1


#: With these variables, the trainer runs as it would on a machine with more and older cores.
OTHER_CPU = {"OMP_NUM_THREADS": "2", "ATEN_CPU_CAPABILITY": "default"}


def crash_and_resume(command: Sequence[str], folder: Path, on_other_cpu: bool) -> Result:
    count, variables = (1, OTHER_CPU) if on_other_cpu else (3, {})
    # The kill races with the trainer, which may just have saved at an epoch's end.
    for attempt in range(5):
        own = [*command, "--out", str(folder / f"killed-{attempt}")]
        train(own, 2, kill=True)
        output = train(own, count, variables=variables)
        if place := re.search(r"resumed at (epoch \d+) (position [1-9]\d*)", output):
            how = (
                "with 2 threads and narrow vectors"
                if on_other_cpu
                else f"at {place[1]}, {place[2]}"
            )
            return result(f"killed, resumed {how}", f"2, {count}", output)
    sys.exit("demo: no kill landed in mid-epoch. Use more data, or a smaller --save-every.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the trainer and its flags")
    command = parser.parse_args().command
    with tempfile.TemporaryDirectory() as folder:
        results = []
        for count in (1, 2):
            print(f"Training on {count} rank{'s' * (count > 1)}", flush=True)
            output = train([*command, "--out", f"{folder}/{count}"], count)
            results.append(result("undisturbed", str(count), output))
        print("Training on 2 ranks, killing them, and resuming on 3", flush=True)
        results.append(crash_and_resume(command, Path(folder, "ranks"), on_other_cpu=False))
        print("The same, resuming on 1 rank with other threads and vectors", flush=True)
        results.append(crash_and_resume(command, Path(folder, "cpu"), on_other_cpu=True))
        print("Training on 3 ranks with a plain all-reduce", flush=True)
        output = train([*command, "--out", f"{folder}/plain", "--plain-all-reduce", "1"], 3)
        return report([*results, result("plain all-reduce, for comparison", "3", output)])


if __name__ == "__main__":
    sys.exit(main())
