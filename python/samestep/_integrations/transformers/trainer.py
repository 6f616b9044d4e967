"""Adapts a transformers Trainer, or a subclass such as TRL's SFTTrainer, in place.

The Trainer's own loop stays. It runs without gradient accumulation, and each of its "batches" is
one whole step, whose micro-batches go through the Trainer's training_step() under a reducer.
"""

import math
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from samestep._base.checks import optional
from samestep._base.patch import replaced
from samestep._base.warning import warn
from samestep._data.loader.loader import PreparedLoader
from samestep._data.loader.options import Options
from samestep._data.loader.step import Step
from samestep._determinism.guard.guard import training_guard
from samestep._distributed.group import join
from samestep._foreign.fsdp import is_sharded
from samestep._integrations.common import check_framework, prepare_loader, refuse
from samestep._integrations.evaluation import EvaluationLoader
from samestep._integrations.trained import digests_of, trained_tensors
from samestep._integrations.transformers import resume, shards, weights
from samestep._integrations.transformers.resume import Start
from samestep._integrations.transformers.run import TrainerRun
from samestep._integrations.transformers.trl_metrics import metrics_shared, notes_metrics
from samestep._train.ddp import bare_model
from samestep._train.model_state.kept import model_kept
from samestep._train.reduce.core import checked_combine
from samestep._train.reduce.coverage import warn_unless_one_model
from samestep._train.reduce.reducer import GradientReducer
from samestep._train.sharded.evaluating import evaluating

_WHO = "prepare"
_refuse = partial(refuse, _WHO)
TESTED = "5.27"
_DECIDED_BY_TRAINER = "device", "ddp_kwargs", "group", "timeout", "num_processes", "process_index"


class _StepLoader:
    """What the Trainer takes for its DataLoader. `loader` is the prepared one, for callbacks."""

    def __init__(self, loader: PreparedLoader, global_batch_size: int, interleaved: bool) -> None:
        self.loader, self.dataset, self.set_epoch = loader, loader.dataset, loader.set_epoch
        self._steps = loader.steps(global_batch_size, interleaved=interleaved)
        self._pass: Any = None

    def __iter__(self) -> Iterator[Step]:
        self._pass = weakref.ref(steps := iter(self._steps))
        return steps

    def end_pass(self) -> None:
        """The Trainer counts its steps, and never asks a pass for more than it has."""
        if (steps := self._pass and self._pass()) is not None:
            # A pass that was never started may be the empty one that a loaded state has left.
            if self.loader.position > 0 and self.loader.state_dict().get("open"):
                next(steps, None)
            steps.close()

    def __len__(self) -> int:
        return len(self._steps)


class _StepInputs(dict[str, torch.Tensor]):
    """A step, which looks like one flat batch to the Trainer's counts of tokens and operations."""

    def __init__(self, step: Step, names: tuple[str, ...], device: torch.device) -> None:
        self.step = step
        batches = [batch if isinstance(batch, Mapping) else {} for batch in step.batches[:]]
        for name in names:
            if all(torch.is_tensor(batch.get(name)) for batch in batches):
                flat = [batch[name].flatten() for batch in batches]
                self[name] = torch.cat(flat or [torch.zeros(0, dtype=torch.long, device=device)])


def _alone(value: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for an Accelerator's collectives, as they would be on one rank."""
    return value


@contextmanager
def _as_on_one_rank(accelerator: Any) -> Iterator[None]:
    """Makes accelerate's collectives return their input. Losses such as DETR's call them too."""
    accelerate = import_module("accelerate")
    state, alone = accelerate.PartialState(), accelerate.DistributedType.NO
    own = dict.fromkeys(("gather", "gather_for_metrics", "reduce", "pad_across_processes"), _alone)
    # All PartialStates share their attributes.
    with replaced(state, num_processes=1, distributed_type=alone), replaced(accelerator, **own):
        yield


def _batch_sizes(args: Any) -> tuple[int, int]:
    return args.per_device_train_batch_size, args.gradient_accumulation_steps


def _refuse_settings(trainer: Any) -> None:
    args, optimizer = trainer.args, str(trainer.args.optim).lower()
    parallel = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1
    _refuse(trainer.is_deepspeed_enabled, "DeepSpeed", "Leave `deepspeed` out.")
    old = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    remedy = 'Use FSDP2, with fsdp_config={"version": 2}.'
    _refuse(old or trainer.is_fsdp_xla_enabled, "FSDP1", remedy)
    _refuse(parallel, "tensor, context or sequence parallelism", "Use data parallelism alone.")
    _refuse(args.n_gpu > 1, "DataParallel over several GPUs", "Start the script with torchrun.")
    _refuse(args.auto_find_batch_size, "auto_find_batch_size", "Choose the batch size yourself.")
    rebalances = args.train_sampling_strategy == "batch_rebalance"
    _refuse(rebalances, "batch_rebalance", "Use group_by_length.")
    early = "lomo" in optimizer or "layerwise" in optimizer
    _refuse(early, "an optimizer that steps during the backward pass", "Choose another `optim`.")
    if (ranks := join(_WHO, None, args.device).size) != args.world_size:
        raise ValueError(
            f"{_WHO}: the launcher has started {ranks} ranks, but the Trainer works with "
            f"{args.world_size}. On a machine without GPUs, pass use_cpu=True in its arguments."
        )


class _Adapter(shards.ShardedTrainer):
    """Comes before the Trainer's own class, so that its methods run around any subclass's.

    Its attributes start with `_samestep`, to keep clear of theirs.
    """

    #: The global batch, and whether a checkpoint's takes its place because the caller gave none.
    _samestep_batch: int
    _samestep_batch_is_implied: bool
    _samestep_options: Options
    _samestep_resume: str | None = None
    _samestep_start = Start()
    #: The loader of the evaluation that is under way.
    _samestep_rounds: EvaluationLoader | None = None
    _samestep_reducer: GradientReducer | None = None
    #: Set for as long as train() runs.
    _samestep_run: TrainerRun | None = None

    def _samestep_plain(self: Any, name: str, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        """Calls one of the Trainer's loader methods, and keeps accelerate from sharding."""
        with replaced(self.accelerator, prepare_data_loader=_alone):
            loader = getattr(self._samestep_stock(), name)(*args, **kwargs)
        if not isinstance(loader, DataLoader):
            raise TypeError(
                f"{_WHO}: {name}() must return a DataLoader; got a {type(loader).__name__}. "
                "Return a plain one, and samestep shards it."
            )
        return loader

    def _samestep_prepared(self: Any, loader: DataLoader[Any], trains: bool) -> PreparedLoader:
        seed = int(self.args.seed if self.args.data_seed is None else self.args.data_seed)
        return prepare_loader(loader, self._samestep_options, seed, self.args.device, trains)

    def train(
        self: Any,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        ignore_keys_for_eval: Any = None,
        **kwargs: Any,
    ) -> Any:
        _refuse_settings(self)
        if resume_from_checkpoint is True:
            latest = resume.last_whole_checkpoint(self.args.output_dir, join(_WHO))
            resume_from_checkpoint = latest or True
        self._samestep_resume, self._samestep_start = resume_from_checkpoint or None, Start()
        self._samestep_reducer = None
        if self._samestep_batch_is_implied and resume_from_checkpoint not in (None, False, True):
            saved = resume.saved_global_batch(Path(resume_from_checkpoint))
            self._samestep_batch = saved or self._samestep_batch
        self.args.gradient_accumulation_steps = 1
        self._samestep_sizes = _batch_sizes(self.args)
        self._samestep_before_sharding()
        given = {"trial": trial, "ignore_keys_for_eval": ignore_keys_for_eval}
        run = TrainerRun(self, given)
        # Only what was passed is passed on, since a subclass's train() may take less.
        kwargs.update({name: value for name, value in given.items() if value is not None})
        try:
            with (
                run.following(),
                replaced(self, _samestep_run=run),
                # The loader's state says where to go on, at no cost.
                replaced(self.args, ignore_data_skip=False),
                training_guard(),
                replaced(self.accelerator, clip_grad_norm_=self._samestep_clip),
            ):
                return self._samestep_stock().train(resume_from_checkpoint, **kwargs)
        finally:
            # The reducer holds memory for several copies of the gradients.
            self._samestep_reducer = None

    def get_train_dataloader(self: Any) -> Any:
        # group_by_length sorts within this many batches, which must not depend on the ranks.
        slots = max(1, self._samestep_batch // self.args.per_device_train_batch_size)
        with replaced(self.args, gradient_accumulation_steps=slots):
            loader = self._samestep_plain("get_train_dataloader")
        loader = self._samestep_prepared(loader, trains=True)
        return _StepLoader(loader, self._samestep_batch, self._samestep_sharded())

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._samestep_batch

    def set_initial_training_values(self: Any, args: Any, dataloader: _StepLoader) -> Any:
        self._samestep_loader = dataloader.loader
        if self._samestep_run is not None:
            self._samestep_run.use(dataloader.loader, dataloader.end_pass)
        values = self._samestep_stock().set_initial_training_values(args, dataloader)
        epochs, per_epoch, *rest, steps = values
        if self._samestep_resume is not None:
            try:
                known = len(dataloader)
            except TypeError:
                known = None
            folder, run = Path(self._samestep_resume), self._samestep_run
            start = self._samestep_start = resume.resume(folder, dataloader.loader, known)
            run.saved, run.resumed = resume.saved_value(folder, "trainer"), True
            weights.load_reference(self, folder)
            epochs, steps = start.limits(args, per_epoch) if known else (epochs, steps)
        return epochs, per_epoch, *rest, steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        self._samestep_stock()._init_training_state(*args, **kwargs)
        return self._samestep_start.epoch, self._samestep_start.skipped

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def _run_epoch(self: Any, *args: Any, **kwargs: Any) -> None:
        if not self._samestep_run.over:
            self._samestep_stock()._run_epoch(*args, **kwargs)

    def _evaluate(self: Any, *args: Any, skip_scheduler: bool = False, **kwargs: Any) -> Any:
        # That is `eval_on_start`. The unbroken run had no such evaluation, which callbacks count.
        if skip_scheduler and self._samestep_resume is not None:
            return {}
        return self._samestep_stock()._evaluate(*args, skip_scheduler=skip_scheduler, **kwargs)

    def _save_checkpoint(self: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        def save() -> None:
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            if self.args.should_save:
                resume.begin_save(folder)
                if not is_sharded(self.model):
                    shards.remove_shards(folder)
            self._samestep_stock()._save_checkpoint(model, trial, *args, **kwargs)

        if self._samestep_run is None:
            save()
        else:
            self._samestep_run.save(save)

    def _save_rng_state(self: Any, output_dir: str) -> None:
        self._samestep_stock()._save_rng_state(output_dir)
        folder, model, run = Path(output_dir), bare_model(self.model), self._samestep_run
        trained = trained_tensors(model, [self._samestep_optimizer()])
        weights.save_rest(self, model, trained, folder)
        values = {"digests": digests_of(trained), "trainer": {} if run is None else run.state()}
        resume.save_loader(folder, self._samestep_loader, self.args, **values)
        warn_unless_one_model(self._samestep_loader._group, {"model": model})

    def _sync_replicated_trainable_parameters(self, model: Any) -> None:
        """Does nothing: the reducer covers the parameters that FSDP does not, such as LoRA's."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Does nothing: the generators have come back with the loader, on any number of ranks."""

    def get_batch_samples(
        self: Any, epoch_iterator: Iterator[Step], num_batches: int, device: torch.device
    ) -> Any:
        if _batch_sizes(self.args) != self._samestep_sizes:
            raise ValueError(
                f"{_WHO}: the batch size and gradient_accumulation_steps must stay "
                f"{self._samestep_sizes}; something, perhaps a callback, made them "
                f"{_batch_sizes(self.args)}. Remove it, and resume from a checkpoint with another "
                "global_batch_size."
            )
        # A resumed run may have been told to stop before its first step.
        if self._samestep_run is not None and not self._samestep_run.may_step():
            return [], None
        if (step := next(epoch_iterator, None)) is not None:
            step._begin()
        names = getattr(self.model, "main_input_name", "input_ids"), "attention_mask"
        return [] if step is None else [_StepInputs(step, names, device)], None

    def training_step(
        self: Any, model: Any, inputs: _StepInputs, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        if self._samestep_reducer is None:
            combine, check = self._samestep_options["combine"], self._samestep_options["check"]
            self._samestep_reducer = GradientReducer(model, combine=combine, check=check)
        # The Trainer does this in each micro-batch. But it may rewrite the weights, as a
        # schedule-free optimizer does, which every rank must do, and only once.
        model.train()
        if callable(train := getattr(self.optimizer, "train", None)):
            train()
        dealt_in_rounds = inputs.step._layout.interleaved
        with (
            metrics_shared(self, self._samestep_loader._group, "train", dealt_in_rounds),
            self._samestep_reducer.accumulate(inputs.step) as total,
        ):
            step = total._open()
            if self._samestep_run is not None:
                self._samestep_run.begin_backward(step)
            for batch in total:
                with _as_on_one_rank(self.accelerator):
                    self._samestep_micro_batch(model, batch, total)
        if self._samestep_run is not None and math.isfinite(step.loss):
            self._samestep_run.skip_nan_filter()
        return total.result["unscaled"].to(self.args.device, torch.float32)  # type: ignore[no-any-return]

    def _samestep_micro_batch(self: Any, model: Any, batch: Any, total: Any) -> None:
        # With its own count of tokens, a micro-batch's loss is their mean. Weighting it by that
        # count gives the mean over the global batch's tokens.
        _, tokens = self._samestep_stock().get_batch_samples(iter([batch]), 1, self.args.device)
        weight = {} if tokens is None else {"weight": tokens}
        scaler = self.accelerator.scaler

        def backward(loss: torch.Tensor, **options: Any) -> None:
            scaled = loss if scaler is None else scaler.scale(loss)
            total.backward({"loss": scaled, "unscaled": loss, **weight})

        if self._samestep_one_backward:
            with replaced(self.accelerator, backward=backward):
                self._samestep_stock().training_step(model, batch, tokens)
        else:
            # A subclass may do any number of backward passes. Their gradients are taken afterwards.
            backward(self._samestep_stock().training_step(model, batch, tokens).detach())

    def _get_grad_norm(self: Any, model: Any, grad_norm: Any = None) -> Any:
        """Without clipping, the Trainer would take the norm in every step, only to log it."""
        step, args = self.state.global_step + 1, self.args
        by_steps = args.logging_strategy == "steps" and step % self.state.logging_steps == 0
        last = self._samestep_loader.end_of_dataloader or step >= self.state.max_steps
        if grad_norm is None and not (by_steps or last or step == 1):
            self.accelerator.unscale_gradients()
            return None
        return self._samestep_stock()._get_grad_norm(model, grad_norm=grad_norm)

    def get_eval_dataloader(self: Any, *args: Any, **kwargs: Any) -> Any:
        loader = self._samestep_plain("get_eval_dataloader", *args, **kwargs)
        return EvaluationLoader(self._samestep_prepared(loader, trains=False))

    def get_test_dataloader(self: Any, *args: Any, **kwargs: Any) -> Any:
        loader = self._samestep_plain("get_test_dataloader", *args, **kwargs)
        return EvaluationLoader(self._samestep_prepared(loader, trains=False))

    def prediction_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if (rounds := self._samestep_rounds) is not None:
                stack.enter_context(rounds.last.keyed(self.args.device))
                if notes_metrics(self):
                    group, counts = rounds.loader._group, rounds.last.samples > 0
                    stack.enter_context(metrics_shared(self, group, "eval", counts=counts))
                    stack.enter_context(_as_on_one_rank(self.accelerator))
                if self._samestep_run is not None:
                    stack.enter_context(model_kept([self.model]))
                stack.enter_context(evaluating(self.model))
            return self._samestep_stock().prediction_step(*args, **kwargs)

    def evaluation_loop(self: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, EvaluationLoader):
            return self._samestep_stock().evaluation_loop(dataloader, *args, **kwargs)
        gather = partial(dataloader.gather, use_gather_object=self.args.eval_use_gather_object)
        with (
            training_guard(),
            replaced(self, gather_function=gather, _samestep_rounds=dataloader),
            replaced(self.accelerator, gather_for_metrics=dataloader.gather),
        ):
            output = self._samestep_stock().evaluation_loop(dataloader, *args, **kwargs)
        return output._replace(num_samples=sum(dataloader.loader._group.gather(dataloader.total)))


#: The Trainer's methods that the adapter overrides, or else uses. docs/frameworks.md tells why each
#: private one is needed.
HOOKS = ["_maybe_log_save_evaluate", "_save", "_issue_warnings_after_load"]
HOOKS += [name for name in dir(_Adapter) if not name.startswith(("__", "_samestep"))]


def _defined_in(kind: type, name: str) -> set[str]:
    """The packages whose classes define this method for `kind`."""
    return {base.__module__.split(".")[0] for base in kind.__mro__ if name in vars(base)}


def is_trainer(item: Any) -> bool:
    """Tells a Trainer without importing transformers."""
    return isinstance(item, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def prepare_trainer(objects: tuple[Any, ...], options: Options) -> Any:
    """Does prepare() for a Trainer, which must be the only object. It is changed in place."""
    if len(objects) != 1 or not is_trainer(trainer := objects[0]):
        raise TypeError(
            "prepare: a transformers Trainer comes alone, and global_batch_size and combine are "
            f"for one; got {[type(item).__name__ for item in objects]}. For a loader, call its "
            "steps(); for Lightning, use LightningStrategy."
        )
    for name in (name for name in _DECIDED_BY_TRAINER if options.get(name) is not None):
        raise ValueError(f"prepare: a Trainer decides on {name} itself. Set it in its arguments.")
    global_batch_size = optional(_WHO, "global_batch_size", options["global_batch_size"])
    checked_combine(_WHO, options["combine"])
    kind, accelerator = type(trainer), trainer.accelerator
    if isinstance(trainer, _Adapter):
        raise ValueError(f"{_WHO}: the Trainer is prepared already. Prepare it once.")
    check_framework(_WHO, "transformers", TESTED, {kind: HOOKS})
    _refuse_settings(trainer)
    size, accumulated = _batch_sizes(trainer.args)
    implied = global_batch_size is None
    global_batch_size = global_batch_size or size * accumulated * trainer.args.world_size
    if global_batch_size % size:
        raise ValueError(
            f"{_WHO}: global_batch_size must be a multiple of per_device_train_batch_size; got "
            f"{global_batch_size} and {size}. Use {(global_batch_size // size + 1) * size}."
        )
    from_trl = [base.__name__ for base in kind.__mro__ if base.__module__.startswith("trl.")]
    if from_trl and "SFTTrainer" not in from_trl:
        warn(
            f"samestep: of TRL's trainers only SFTTrainer is tested; got a {kind.__name__}. If it "
            "generates or keeps data between micro-batches, its weights may depend on the ranks. "
            "Compare a short run on one and on two ranks."
        )
    trainer.__class__ = type(kind.__name__, (_Adapter, kind), {"__module__": kind.__module__})
    trainer._samestep_batch, trainer._samestep_batch_is_implied = global_batch_size, implied
    trainer._samestep_options = options
    trainer._samestep_one_backward = _defined_in(kind, "training_step") <= {"transformers", "trl"}
    # Otherwise a loss would be multiplied by the number of ranks, to undo DDP's mean.
    trainer.args.average_tokens_across_devices = False
    stock = accelerator.prepare_model

    def without_ddp(model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        return stock(model, device_placement, evaluation_mode=True)

    accelerator.prepare_model = without_ddp
    return trainer
