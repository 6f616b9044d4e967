"""samestep env: what in this set-up threatens reproducibility."""

import json
import os
import platform
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch

import samestep
from samestep._native import ops

#: For each variable that can change results: its harmless values, and the effect of any other.
_VARIABLES = {
    "ATEN_CPU_CAPABILITY": ((), "changes the bits of any op that has no portable kernel"),
    "ONEDNN_MAX_CPU_ISA": ((), "changes the bits of any op that has no portable kernel"),
    "NVIDIA_TF32_OVERRIDE": ((), "changes the precision of matrix products"),
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": (("0",), "changes the precision of matrix products"),
    "TORCHINDUCTOR_MAX_AUTOTUNE": (("0",), "picks compiled kernels by timing them"),
    "NCCL_NVLS_ENABLE": (("0",), "lets the switch sum gradients in no fixed sequence"),
}


#: The packages whose kernels do not look at torch's switch, so that the guard cannot reach them.
_KERNEL_LIBRARIES = (
    "apex",
    "bitsandbytes",
    "causal_conv1d",
    "cut_cross_entropy",
    "deepspeed",
    "fla",
    "kernels",
    "liger_kernel",
    "mamba_ssm",
    "transformer_engine",
    "unsloth",
    "xformers",
)


def _threats(gpus: list[str]) -> Iterator[tuple[str, str, str]]:
    """Each threat's name, its reason and the advice."""
    if os.environ.get("PYTHONHASHSEED", "random") in ("random", ""):
        reason = "is not fixed, so sets of strings iterate in another order in each run"
        yield "PYTHONHASHSEED", reason, "Sort such sets, or export PYTHONHASHSEED=0."
    if len(set(gpus)) > 1:
        reason = "are of several models, whose kernels differ"
        yield "GPUs", reason, "Use one model, with CUDA_VISIBLE_DEVICES."
    for name in filter(find_spec, _KERNEL_LIBRARIES):
        reason = "is installed, and its kernels may add in any sequence or be chosen by timing"
        yield name, reason, "If your model uses them, compare two runs with `samestep check`."
    for name, (harmless, effect) in _VARIABLES.items():
        if (value := os.environ.get(name, "")) and value.lower() not in harmless:
            yield name, f"is {value!r}, which {effect}", "Unset it, or set it alike for every run."


def describe() -> dict[str, Any]:
    module = torch.get_device_module()
    gpus = [module.get_device_name(i) for i in range(torch.accelerator.device_count())]
    threats = _threats(gpus)
    return {
        "samestep": samestep.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpus": gpus,
        **json.loads(ops._gpu_libraries()),
        "threats": [{"name": n, "reason": r, "advice": a} for n, r, a in threats],
    }


def as_text(description: dict[str, Any]) -> str:
    facts = {**description, "gpus": ", ".join(description["gpus"]) or "none"}
    threats = facts.pop("threats")
    lines = [f"{name:<10}{value}" for name, value in facts.items()]
    lines.append("\nThreats to reproducibility:" if threats else "\nNo threat was found.")
    lines += ["  - {name}: {reason}.\n    {advice}".format(**threat) for threat in threats]
    return "\n".join(lines)
