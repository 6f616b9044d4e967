"""The one door to the C++ library. It loads the library, and declares the types of its ops.

A test compares each declaration here with the schema that the library registers. Seeds, keys and
digests cross as signed 64-bit integers. A process group crosses as its name, which is empty for a
group of one. `who` is the name of the public function that an error is reported for.
"""

from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from samestep_build.locate import find_prefix, no_library

# The library is chosen by torch's version before it is loaded: torch's C++ interface changes with
# every minor release, and a mismatch could crash the process instead of raising.
_LIB = find_prefix(str(torch.__version__)) / "lib"

cmake_prefix_path = str(_LIB / "cmake")
"""The folder for CMAKE_PREFIX_PATH, so that find_package(samestep) finds this package's library."""
library_path = str(_LIB / "libsamestep.so")

try:
    torch.ops.load_library(library_path)
except OSError as error:
    raise no_library(str(torch.__version__), str(error.__cause__ or error)) from None

#: Text that may also be bytes, as a path must be if it is not valid UTF-8.
Text = str | bytes
Tensors = Sequence[Tensor]
#: The name of each part of a module, with its form; see csrc/checkpoint/fit.h.
Forms = list[tuple[str, str]]
#: A layout's batch_size, slots, ranks, rank and tail.
LayoutFields = tuple[int, int, int, int, int]
#: A leg's id, seed, epoch and start.
LegFields = tuple[int, int, int, int]
#: A model's id, parameters and buffers, whether its reducer has made a step, and the name and the
#: rule of each of those tensors; see csrc/reduce/model_state.h.
ModelFields = tuple[int, list[Tensor], list[Tensor], bool, list[str], list[int]]
#: Among how many ranks a unit is divided, and for each of its parameters this rank's shard, the
#: dimension that is cut, its whole size and the gradient's device; see csrc/reduce/rounds.h.
UnitFields = tuple[int, list[tuple[Tensor, int, int, torch.device]]]
#: A sharded tensor's name, this rank's piece, the whole shape, the piece's offsets in it, and
#: whether this rank writes it; see csrc/checkpoint/shards.h.
PieceFields = tuple[str, Tensor, list[int], list[int], bool]
#: A step's means, whether they have names, its bindings' two dicts, its shards, any warning, and
#: the loss and digest for the journal; see csrc/reduce/reduction.h.
StepFields = tuple[
    dict[str, Tensor],
    bool,
    dict[str, Tensor],
    dict[str, str],
    list[Tensor | None],
    str | None,
    float,
    int,
]
#: One column of some segments: segment i starts at `tensors[which[i]][starts[i]]`.
Fetched = tuple[list[Tensor], Tensor, Tensor]
#: A finding's op, reason, count and advice.
FindingFields = tuple[str, str, int, str]


class OrderHandle(Protocol):
    """An order; see include/samestep/order/order.h."""

    def info(self) -> tuple[str, int, str, int, bool]:
        """Its name, size, digest and dataset size, and whether a position is a whole batch."""

    def read(self, seed: int, epoch: int, spans: Tensor, across: bool) -> tuple[Tensor, list[int]]:
        """The indices of each row of `spans`, a position and a count, and where each row ends."""

    def spares(self, seed: int, epoch: int, position: int) -> list[int]: ...
    def sampled_indices(self) -> list[int]: ...
    def under_changes(self, changes: str) -> "OrderHandle": ...


class SkipsHandle(Protocol):
    """Counts skipped samples; see csrc/order/skips.h."""

    def note(
        self, epoch: int, position: int, size: int, index: Text, cause: Text, replay: bool
    ) -> str | None: ...


class WitnessHandle(Protocol):
    """Compares the ranks' digests without a collective; see csrc/distributed/witness.h."""

    def differs(self, point: str, digest: str) -> bool: ...


class PackingHandle(Protocol):
    """A plan of packed rows; see include/samestep/order/packing.h."""

    def info(self) -> tuple[int, int, str]:
        """The number of rows, the tokens in all, and the fingerprint of any token files."""

    def segments(self, rows: list[int]) -> Tensor:
        """The document, offset and length of each segment of these rows."""

    def fill(
        self,
        rows: list[int],
        pad_id: int,
        tokens: Fetched | None,
        labels: Fetched | None,
        kept: list[Fetched],
    ) -> list[Tensor]:
        """The rows' four columns, and then the kept ones. Token files need no `tokens`."""


class TokenFilesHandle(Protocol):
    """See include/samestep/data/token_files.h."""

    def error(self) -> tuple[int, str]:
        """The errno and the message if a file could not be read, and else 0."""

    def info(self) -> tuple[int, int, str]:
        """The documents, the tokens and the fingerprint."""

    def read(self, document: int) -> Tensor: ...
    def locate(self, document: int) -> tuple[int, int]: ...
    def pack(self, length: int, strategy: str, too_long: str) -> PackingHandle: ...


class RulesHandle(Protocol):
    """The options that decide who takes which positions; see csrc/order/plan.h."""

    def batch_layout(self, who: str) -> LayoutFields:
        """The layout of a shard."""

    def loader_layout(self) -> LayoutFields:
        """The layout of plain iteration over a prepared loader."""

    def step_layout(self, global_batch_size: int | None, micro_batches: int | None) -> LayoutFields:
        """The layout of steps(), from one of the two sizes."""

    def agree(self, group: str, seed: int, explicit_seed: bool, others: dict[str, str]) -> int:
        """Collective. Checks that all ranks have these options, and returns rank 0's seed."""


class LayoutHandle(Protocol):
    """The shape of a step; see csrc/order/plan.h. A leg covers positions `start` to `size`."""

    def resized(self, positions: int | None) -> LayoutFields:
        """This layout with a global batch of so many positions, if that is given."""

    def count_steps(self, size: int, start: int) -> tuple[int, int, bool]:
        """Returns three facts about the positions from `start` to `size`.

        They are the number of steps, the number in which this rank has a part, and whether every
        rank has a part in every step.
        """

    def plan_steps(self, size: int, start: int, first: int, count: int) -> tuple[Tensor, Tensor]:
        """Plans `count` steps from step number `first`, and returns two tables.

        The first has each step's position, end and number of parts on this rank. The second has the
        fields of all those parts.
        """

    def empty_epoch(self, size: int) -> str:
        """The refusal of an epoch that drop_last leaves without a step."""

    def count_replay(self, who: str, size: int, position: int, count: int) -> int:
        """Checks a request to see `count` positions again, and returns how many there are."""

    def lanes_at(self, lanes: int, steps: bool, position: int) -> list[tuple[int, int]]:
        """Each slot that this rank reads for the step at `position`, with its lane."""


class ProgressHandle(Protocol):
    """A loader's seed and cursor. csrc/order/progress.h describes each method.

    A cursor is an epoch and a position. `order`, `size` and `digest` identify the loader's order.
    """

    def seed(self) -> int: ...
    def cursor(self) -> tuple[int, int]: ...
    def next(self) -> tuple[int, int]: ...
    def shown(self) -> tuple[int, int]: ...
    def know_samples(self, samples: str) -> None: ...
    def state(self, order: str, size: int, digest: str, data: str) -> str: ...
    def begin_pass(self, steps: bool) -> LegFields | None: ...
    def owns(self, leg: int) -> bool: ...
    def advance(self, leg: int, position: int, ended: bool) -> None: ...
    def follow(
        self, leg: int, epoch: int, steps: bool, position: int, ended: bool
    ) -> LegFields | None: ...
    def end_pass(self, leg: int, peeked: bool, interrupted: bool) -> None: ...
    def open_pass(self) -> int: ...
    def leave_pass(self, number: int, ended: bool) -> None: ...
    def settle_seed(self, group: str, shuffler: str, size: int) -> None: ...
    def order_under(self, order: OrderHandle) -> OrderHandle: ...
    def lag(self, epoch: int, position: int, ended: bool, open: bool) -> None: ...
    def held(self) -> bool: ...
    def release(self) -> None: ...
    def set_epoch(self, epoch: int) -> None: ...
    def seek(self, position: int, size: int) -> None: ...
    def seed_after(self, state: str) -> int: ...
    def check(self, state: str, order: str, size: int, digest: str, data: str) -> str | None: ...
    def advance_across(self, leg: int, position: int, size: int) -> None: ...
    def jump(self, group: str, epoch: int, position: int, size: int) -> None: ...
    def set_weights(self, group: str, order: OrderHandle, weights: list[float]) -> None: ...
    def set_global_batch(self, group: str, rules: RulesHandle, size: int) -> None: ...
    def use_across(self, across: bool) -> None: ...
    def across(self, epoch: int, position: int) -> bool: ...
    def changes(self) -> str: ...
    def steered_batch(self) -> int | None: ...
    def load(self, state: str, global_batch: int) -> None: ...
    def begin_step(self, epoch: int, position: int) -> bool: ...
    def end_step(self, epoch: int, position: int) -> None: ...
    def take_back_step(self, back: bool) -> None: ...
    def half_step(self) -> str | None: ...
    def note_step(
        self, epoch: int, position: int, slots: int, loss: float, gradients: int
    ) -> tuple[str | None, str | None]: ...
    def begin_journal(self, path: Text, id: int, loader: str, writes: bool) -> None: ...
    def take_journal(self, other: "ProgressHandle") -> None: ...
    def expect_journal(
        self, group: str, path: Text, id: int, loader: str, repeats: bool
    ) -> None: ...
    def global_batch(self) -> int: ...
    def use_global_batch(self, size: int) -> str | None: ...


class RendezvousHandle(Protocol):
    """The store at which the ranks have met. See csrc/distributed/rendezvous.h."""

    def store(self) -> tuple[str, int, bool, str]:
        """The store's host and port, whether this process serves it, and a prefix for entries."""


class ShutdownTimerHandle(Protocol):
    """See csrc/distributed/shutdown.h."""

    def stop(self) -> None: ...


class HandedHandle(Protocol):
    """The batch or step that a loader handed out last; see csrc/data/metrics.h."""

    def rows_to_keep(self, group: str, rows: list[int], form: str) -> list[int]:
        """Returns how many rows of each value are not padding. Collective.

        `rows` has each value's length, or -1 for a scalar. `form` describes the structure around
        the values, which must be equal on all ranks.
        """


class ReductionHandle(Protocol):
    """The steps of a GradientReducer. csrc/reduce/reduction.h describes each method."""

    def require_idle(self) -> None: ...
    def begin(
        self,
        group: str,
        seed: int,
        epoch: int,
        position: int,
        slots: int,
        ranks: int,
        rank: int,
        parts: list[tuple[int, int, int, bool]],
        models: list[ModelFields],
        draw: int,
        joint: bool,
        units: list[UnitFields],
        host: str,
        digest: bool,
    ) -> None:
        """`parts` has each micro-batch's slot, position and samples, and whether it has gaps."""

    def enter(self) -> None: ...
    def key(self) -> int: ...
    def submit(self, form: int, tensors: dict[str, Tensor], numbers: dict[str, float]) -> bool: ...
    def collect(self) -> None: ...
    def leave(
        self,
        tensors: dict[str, Tensor],
        notes: dict[str, str],
        rebound: list[tuple[Tensor, Tensor]],
    ) -> None: ...
    def refuse(self, reason: str | None) -> None: ...
    def changed(self, tensors: Tensors) -> bool: ...
    def hold(self, encoding: Tensors) -> None: ...
    def join(self) -> list[Tensor]: ...
    def resubmit(self, encoding: Tensors) -> Tensor | None: ...
    def offer(self, unit: int, gradients: list[Tensor | None], last: bool) -> bool: ...
    def meet(self, wanted: int | None, done: bool) -> list[int]: ...
    def owes_round(self) -> bool: ...
    def finish(self, keep_start: bool) -> StepFields: ...
    def can_pause(self) -> bool: ...
    def show_start(self, shown: bool) -> None: ...
    def forget_start(self) -> None: ...
    def abandon(self, reason: str | None) -> None: ...
    def trained(self) -> bool: ...
    def bytes_sent(self) -> int: ...


class KeptModelHandle(Protocol):
    """Undoes what is written to some tensors; see csrc/ops/reducer_ops.cpp."""

    def changed(self, tensors: Tensors) -> bool: ...
    def restore(self) -> None: ...


class CheckpointHandle(Protocol):
    """A checkpoint's entries; see csrc/checkpoint/entries.h and fit.h."""

    def write(
        self,
        group: str,
        path: Text,
        texts: dict[str, str],
        tensors: dict[str, Tensor],
        pieces: list[PieceFields],
    ) -> tuple[tuple[int, str], int]:
        """Collective. Returns an errno, which is 0 after success, its message, and the checksum."""

    def read(self, group: str, path: Text) -> tuple[int, str]:
        """Collective. Returns an errno, which is 0 after success, and its message."""

    def contents(self) -> tuple[dict[str, str], dict[str, Tensor]]:
        """The entries that hold JSON, and a meta tensor for each that holds a tensor."""

    def read_into(self, name: str, target: Tensor, offsets: list[int]) -> tuple[int, str]:
        """Reads a tensor, or its piece at `offsets`. Returns an errno or 0, and its message."""

    def optimizer_node(self, entry: str) -> str: ...
    def takes_buffer_shapes(self) -> bool:
        """Whether a model must take its buffers' shapes from this checkpoint."""

    def object_entry(self, name: str) -> str:
        """The name of the object's entry. Raises ValueError if it has none."""

    def checksum(self) -> int: ...
    def add_generators(self, states: dict[str, Tensor]) -> None: ...
    def generators(self) -> dict[str, Tensor]: ...
    def require_whole(self, names: list[str]) -> None: ...
    def should_repeat(self, names: list[str]) -> bool: ...
    def note_loader(
        self, name: str, batch_size: int, batched: bool, lanes: int, drop_last: bool
    ) -> None:
        """Adds a loader's batch size to the settings that are saved, or compared."""

    def changed_settings(self) -> list[str]:
        """A warning for each setting that the checkpoint records differently."""


class GuardHandle(Protocol):
    """A guard that is on; see include/samestep/determinism/guard.h."""

    def report(self) -> tuple[list[FindingFields], str]:
        """The findings, and the same as a table."""

    def warnings(self) -> list[str]:
        """What the guard warned of as it started."""

    def stop(self) -> None:
        """Ends the guard, after which it reports nothing."""


class TraceHandle(Protocol):
    """A trace that is being written; see csrc/trace/recorder.h."""

    def close(self, whole: bool, last: list[int]) -> None:
        """Ends the trace. If the run is `whole`, it gets the digests `last` and an end."""


class Ops(Protocol):
    """The private ops in `torch.ops.samestep`. Each comment names the file that defines them."""

    # csrc/ops/order_ops.cpp
    def _sequential(self, size: int) -> OrderHandle: ...
    def _random(
        self, size: int, replacement: bool, num_samples: int | None, order: str
    ) -> OrderHandle: ...
    def _weighted(self, weights: Tensor, num_samples: int, replacement: bool) -> OrderHandle: ...
    def _mixture(
        self, sizes: Tensor, weights: Tensor, num_samples: int, initial_sizes: Tensor | None = None
    ) -> OrderHandle: ...
    def _block(
        self,
        size: int,
        replacement: bool,
        num_samples: int | None,
        block_size: int | None,
        window_blocks: int | None,
    ) -> OrderHandle: ...
    def _token_budget(self, lengths: Tensor, max_tokens: int) -> OrderHandle: ...
    def _packing(
        self, lengths: Tensor, length: int, strategy: str, too_long: str
    ) -> PackingHandle: ...
    def _check_kept(self, name: str) -> None: ...
    def _token_files(
        self, paths: Sequence[Text], dtype: str, separator: int | None
    ) -> TokenFilesHandle: ...
    def _spare_positions(self, seed: int, epoch: int, first: int, size: int) -> list[int]: ...
    def _retries(self, index: int, key: int, spares: list[int]) -> list[int]: ...
    def _spares_per_stretch(self) -> int: ...
    def _skips(self, most: float, ranks: int) -> SkipsHandle: ...
    def _describe_changes(self, changes: str) -> list[str]: ...
    def _across_with_set_epoch(self) -> str: ...
    def _key(self, purpose: int, seed: int, epoch: int, position: int, slot: int) -> int: ...
    def _batch_keys(
        self, seed: int, epoch: int, position: int, count: int, batched: bool, wrap: int
    ) -> list[int]:
        """The key of each of a batch's `count` samples, and then the batch's own."""

    # csrc/ops/loader_ops.cpp. A state crosses as its JSON.
    def _rules(
        self,
        batch_size: int,
        ranks: int,
        rank: int,
        drop_last: bool,
        even_batches: bool,
        split_batches: bool,
        batched: bool,
        lanes: int,
    ) -> RulesHandle: ...
    def _layout(
        self, batch_size: int, slots: int, ranks: int, rank: int, tail: int, interleaved: bool
    ) -> LayoutHandle: ...
    def _progress(self, order: str, seed: int, explicit_seed: bool) -> ProgressHandle: ...
    def _forget_shuffles(self) -> None: ...
    def _unrepeatable(self, what: Text) -> str: ...
    def _agree_on_samples(self, group: str, own: str, refusal: str) -> str: ...
    def _samples_text(
        self, libraries: str, samples: list[tuple[str, int | None, int | None]]
    ) -> str: ...
    def _sample_seed(self) -> int: ...
    def _agree_on_order(self, group: str, state: str, sample: str) -> None: ...
    def _parse_state(self, state: str) -> str:
        """The state with each field in its own type. Raises ValueError if it is damaged."""

    # csrc/ops/group_ops.cpp
    def _launch(self) -> tuple[int, int] | None:
        """This process's rank and the number of ranks, if a launcher started it."""

    def _meet(self, who: str, gpu: str, milliseconds: int) -> RendezvousHandle: ...
    def _gpu_identity(self, device: torch.device) -> str: ...
    def _not_connected(self, who: str, cause: str) -> str: ...
    def _bind_device(self, who: str, group: str, device: torch.device) -> None: ...
    def _has_host_backend(self, group: str) -> bool: ...
    def _shutdown_timer(self, groups: list[str], failed: bool) -> ShutdownTimerHandle:
        """Aborts the groups' NCCL backends, at once if `failed`, and else unless stopped soon."""

    def _choose_device(self, who: str, wanted: torch.device | None) -> torch.device: ...
    def _agree(
        self, group: str, who: str, fields: dict[str, str], remedy: str, own: str
    ) -> list[str]: ...
    def _fail_together(self, group: str, who: str, kind: str, message: Text) -> None: ...
    def _witness(self, group: str, token: str) -> WitnessHandle: ...
    def _witness_is_due(self, step: int, ended: bool) -> bool: ...
    def _handed(
        self, epoch: int, position: int, samples: int, real: int, even: bool
    ) -> HandedHandle: ...
    def _gather_rows(self, group: str, who: str, rows: Tensor) -> Tensor: ...
    def _swap_bytes(self, group: str, outgoing: Tensors) -> list[Tensor]: ...

    # csrc/ops/reducer_ops.cpp
    def _reduction(self, overlap: bool, checks: bool, sees_optimizers: bool) -> ReductionHandle: ...
    def _combine_rules(
        self, combine: dict[str, str], names: list[str], strict: bool
    ) -> list[int]: ...
    def _compare_models(self, group: str, tensors: dict[str, Tensor]) -> str | None: ...
    def _keep_model(self, parameters: Tensors, buffers: Tensors) -> KeptModelHandle: ...
    def _adopt_rank_0(self, group: str, parameters: Tensors, buffers: Tensors) -> int: ...
    def _stepped_outsider(self, tensors: Tensors) -> str | None: ...
    def _clip_grad_norm(
        self,
        gradients: Tensors,
        which: list[int],
        divisions: list[list[str]],
        max_norm: float,
        norm_type: float,
        error_if_nonfinite: bool,
    ) -> Tensor:
        """Gradient i is divided among the groups that `divisions[which[i]]` names."""

    def _watch_update(self, shards: Tensors) -> None: ...
    def _end_shard_watch(self) -> str | None: ...

    # csrc/ops/checkpoint_ops.cpp
    def _checkpoint(self) -> CheckpointHandle: ...
    def _check_name(self, who: str, name: Text) -> None: ...
    def _check_module(self, name: str, saved: Forms, own: Forms) -> None: ...
    def _changed_setting(self, name: str, saved: str, now: str) -> str: ...
    def _buffers_have_varied(self) -> bool: ...
    def _gather_generators(
        self, group: str, device: torch.device, others: dict[str, str]
    ) -> dict[str, Tensor]: ...
    def _restore_generators(
        self, group: str, device: torch.device, saved: dict[str, Tensor]
    ) -> tuple[int | None, dict[str, str]]: ...
    def _remove_journal(self, path: Text) -> None: ...
    def _read_journal(
        self, path: Text, id: int, loader: str
    ) -> list[tuple[int, int, float, int]]: ...
    def _loader_text(self, state: str, global_batch: int) -> str: ...

    # csrc/ops/runtime_ops.cpp
    def _key_generators(self, device: torch.device, key: int) -> None: ...
    def _key_generator(self, generator: torch.Generator | None, key: int) -> None: ...
    def _digest_rows(
        self, running: int, texts: list[Text], counts: list[int], tensors: Tensors
    ) -> list[int]: ...
    def _set_own_threads(self, count: int) -> int: ...
    def _digest_all(self, tensors: Tensors, rest: str) -> int: ...
    def _name_torch(self, version: str) -> None: ...
    def _platform(self) -> str: ...
    def _gpu_libraries(self) -> str: ...
    def _settings(self) -> str: ...
    def _guard(
        self, warn: bool, threads: int | None, allow: list[str], audit: bool, stand_ins: int | None
    ) -> GuardHandle: ...
    def _training_guard(self) -> GuardHandle: ...
    def _note_nccl_group(self) -> None: ...

    # csrc/ops/trace_ops.cpp. `generators` holds the digest of each of Python's own.
    def _trace(self, folder: Text | None, ops: bool, known: tuple[int, int] | None) -> TraceHandle:
        """Without a folder, it opens the trace that `samestep check` asks for.

        `known` is the rank and the number of ranks, if a process group knows them.
        """

    def _trace_batch(self, digest: int, epoch: int | None, position: int) -> None: ...
    def _digest_each(self, tensors: Tensors) -> list[int]: ...
    def _enter_region(self, name: Text, source: Text, inputs: Tensors, before: int) -> int: ...
    def _leave_region(self, outputs: Tensors) -> None: ...
    def _trace_value(self, name: Text, digest: int) -> None: ...
    def _trace_generators(self, generators: dict[str, str]) -> None: ...
    def _begin_update(
        self, weights: Tensors, gradients: list[Tensor | None], sharded: bool
    ) -> None: ...
    def _end_update(
        self, weights: Tensors, buffers: Tensors, names: Text, generators: dict[str, str]
    ) -> None: ...
    def _compare_traces(
        self, a: Text, b: Text, rerun: bool
    ) -> tuple[int, str, str, int, int, int, str, str, str, str, list[str], str, int, int]:
        """The fields of a verdict."""


ops = cast(Ops, torch.ops.samestep)
# A library from a wheel serves several builds of torch, and checkpoints record which one ran.
ops._name_torch(str(torch.__version__))
