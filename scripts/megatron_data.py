"""Imports megatron-core's dataset modules, which tests and benchmarks compare samestep with."""

import importlib
import warnings
from typing import Any
from unittest import mock

import torch


def megatron(name: str) -> Any:
    """Returns `megatron.core.datasets.NAME`."""
    # The package scripts its fused kernels as it is imported, with a function that the newest torch
    # lacks. Its datasets use none of them.
    unscripted = mock.patch.object(torch.jit, "script", lambda function: function, create=True)
    with unscripted, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return importlib.import_module(f"megatron.core.datasets.{name}")
