"""Same step, same samples, same weights: on a rerun, after a crash, on another number of ranks."""

# First, so that `samestep check`, which waits for torch, finds no module of ours half loaded.
import torch as _torch  # noqa: F401

from samestep._checkpoint.checkpoint import load_checkpoint, save_checkpoint
from samestep._guard import Finding, deterministic
from samestep._loader.loader import PreparedLoader
from samestep._loader.step import Step, Steps
from samestep._model import unwrap
from samestep._native import cmake_prefix_path
from samestep._packing import Packed, Segment
from samestep._prepare.prepare import prepare
from samestep._reduce import GradientReducer
from samestep._rng import sample_seed, set_seed
from samestep._samplers.samplers import (
    MixtureSampler,
    SeedableRandomSampler,
    TokenBudgetBatchSampler,
    WeightedSampler,
)
from samestep._samplers.shard import BatchSamplerShard
from samestep._trace import trace

__version__ = "0.1.0"

__all__ = [
    "BatchSamplerShard",
    "Finding",
    "GradientReducer",
    "MixtureSampler",
    "Packed",
    "PreparedLoader",
    "SeedableRandomSampler",
    "Segment",
    "Step",
    "Steps",
    "TokenBudgetBatchSampler",
    "WeightedSampler",
    "cmake_prefix_path",
    "deterministic",
    "load_checkpoint",
    "prepare",
    "sample_seed",
    "save_checkpoint",
    "set_seed",
    "trace",
    "unwrap",
]
