"""Trains one model in four ways. Exits with 0 only if samestep's three end with equal weights."""

import argparse
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ranks import ranks


class Result(NamedTuple):
    name: str
    ranks: str
    accuracy: float
    digest: str


def train(command: Sequence[str], count: int, kill: bool = False) -> str:
    """Rank 0's output. With `kill`, all ranks get SIGKILL once two fifths of the steps are done."""
    output = ""
    with ranks(command, count) as processes:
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


def crash_and_resume(command: Sequence[str], folder: Path) -> Result:
    # The kill races with the trainer, which may just have saved at an epoch's end.
    for attempt in range(5):
        own = [*command, "--out", str(folder / f"killed-{attempt}")]
        train(own, 2, kill=True)
        output = train(own, 3)
        if place := re.search(r"resumed at (epoch \d+) (position [1-9]\d*)", output):
            return result(f"killed, resumed at {place[1]}, {place[2]}", "2, 3", output)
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
        results.append(crash_and_resume(command, Path(folder)))
        print("Training on 3 ranks with a plain all-reduce", flush=True)
        output = train([*command, "--out", f"{folder}/plain", "--plain-all-reduce", "1"], 3)
        return report([*results, result("plain all-reduce, for comparison", "3", output)])


if __name__ == "__main__":
    sys.exit(main())
