"""The `samestep` command. It is outside the package, since `samestep build` must run when that
cannot be imported.
"""

import sys

from samestep_build.command import build


def main() -> int:
    """Runs the command, and returns its exit status."""
    if sys.argv[1:2] == ["build"]:
        return build(sys.argv[2:])
    try:
        from samestep._cli.main import main as run
    except ImportError as error:
        print(error, file=sys.stderr)
        return 2
    return run()


if __name__ == "__main__":
    sys.exit(main())
