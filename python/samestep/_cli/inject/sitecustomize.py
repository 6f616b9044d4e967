"""Starts a trace in an unmodified program, as soon as it has imported torch."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).parent


def _start() -> None:
    try:
        from samestep._determinism.trace.requested import trace_this_process
    except ImportError as error:
        print(f"samestep check: {sys.executable} cannot trace: {error}", file=sys.stderr)
    else:
        trace_this_process()


class _AfterTorch:
    """An import hook that starts the trace once `import torch` has finished.

    Every Python process of the command loads this file. Importing torch here would slow down those
    that do not use it, and would come before any variables that a program sets for torch.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_start(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _start()

            loader.exec_module = execute_and_start
        return spec


# A .pth file may have imported torch already.
if "torch" in sys.modules:
    _start()
else:
    sys.meta_path.insert(0, _AfterTorch())

# Python imports only the first sitecustomize on its path, which is this one. Execute the one that
# it hides too, or the program would behave differently under `samestep check`.
_hidden = PathFinder.find_spec(
    "sitecustomize", [entry for entry in sys.path if Path(entry) != _HERE]
)
if _hidden is not None and _hidden.loader is not None:
    _hidden.loader.exec_module(module_from_spec(_hidden))
