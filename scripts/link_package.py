"""Makes a built package importable in this environment, with its `samestep` command."""

import sys
import sysconfig
from pathlib import Path

(Path(sysconfig.get_path("purelib")) / "samestep-build.pth").write_text(f"{sys.argv[1]}\n")
command = Path(sysconfig.get_path("scripts")) / "samestep"
command.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m samestep_command "$@"\n')
command.chmod(0o755)
