"""Runs clang-tidy on every file of a build, and remembers the clean ones outside the checkout."""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samestep" / "clang-tidy"
SEARCHED = (".", "include", "csrc", "third_party", "examples/cpp", "tests/cpp")


def own_includes(file: Path, found: set[Path]) -> set[Path]:
    """The file, and every header of this project that it reaches."""
    found.add(file)
    for name in re.findall(r'^#include [<"](.+)[>"]', file.read_text(), re.MULTILINE):
        for folder in (file.parent, *(ROOT / folder for folder in SEARCHED)):
            if (header := (folder / name).resolve()).is_file() and header not in found:
                own_includes(header, found)
    return found


def check(build: Path, toolchain: str, entry: dict[str, str]) -> bool:
    file = Path(entry["file"]).resolve()
    inputs = [*sorted(own_includes(file, set())), ROOT / ".clang-tidy"]
    key = hashlib.sha256((toolchain + entry["command"].replace(str(ROOT), "")).encode())
    for path in inputs:
        key.update(path.read_bytes())
    if (stamp := CACHE / key.hexdigest()).exists():
        return True
    command = [
        "clang-tidy",
        "--quiet",
        f"--config-file={ROOT / '.clang-tidy'}",
        "--extra-arg=-Wno-unknown-warning-option",
        # libstdc++ 12's stable_sort calls a function that it has itself deprecated.
        "--extra-arg=-Wno-deprecated-declarations",
        "-p",
        str(build),
        str(file),
    ]
    outcome = subprocess.run(command, capture_output=True, text=True, check=False)
    if outcome.returncode == 0:
        stamp.touch()
    else:
        print(outcome.stdout, outcome.stderr, flush=True)
    return outcome.returncode == 0


def main() -> int:
    build = Path(sys.argv[1])
    entries = json.loads((build / "compile_commands.json").read_text())
    # Nearly all the time goes into torch's headers, so the files that the build joins are checked
    # joined, too. Those lie in the build's folder.
    own = [entry for entry in entries if "/googletest/" not in entry["file"]]
    toolchain = subprocess.check_output(["clang-tidy", "--version"], text=True).split("Host CPU")[0]
    toolchain += (build / "torch-version.txt").read_text()
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(lambda entry: check(build, toolchain, entry), own))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files are clean")
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
