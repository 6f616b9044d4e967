"""The strategy behind samestep.LightningStrategy.

Lightning's loops stay. They run without gradient accumulation, and each of their training "batches"
is one whole step, whose micro-batches go through the module's training_step() under a reducer.
"""

import inspect
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils.data import DataLoader

from samestep._frameworks.common import (
    Quiet,
    check_framework,
    key_device_too,
    refuse_any,
    repeatable_kernels,
    replaced,
    threads_are_chosen,
)
from samestep._frameworks.lightning_data import RoundLoader, StepLoader, Ticket
from samestep._frameworks.lightning_logs import Logs
from samestep._group import join
from samestep._loader.step import Step
from samestep._prepare.loaders import LoaderMaker
from samestep._reduce.reducer import GradientReducer

_WHO = "LightningStrategy"
TESTED = "2.6"
# Lightning comes under two names, and the Trainer of one refuses a strategy of the other.
_OLD_NAME = "lightning.pytorch" not in sys.modules and (
    "pytorch_lightning" in sys.modules or not find_spec("lightning")
)
_PACKAGE = "pytorch_lightning" if _OLD_NAME else "lightning.pytorch"
lightning: Any = import_module(_PACKAGE)
#: The name under which the loss goes through the reducer as it was before a scaler had it.
_UNSCALED = "unscaled loss"
_CPU = torch.device("cpu")


def _refuse_settings(trainer: Any) -> None:
    module, callbacks = trainer.lightning_module, {type(c).__name__ for c in trainer.callbacks}
    changers = sorted(callbacks & {"GradientAccumulationScheduler", "BatchSizeFinder"})
    refuse_any(
        _WHO,
        {
            "manual optimization": (
                not module.automatic_optimization,
                "Use automatic optimization, or GradientReducer in a loop of your own.",
            ),
            "a LightningModule with a backward() of its own": (
                type(module).backward is not lightning.LightningModule.backward,
                "Use on_before_backward and on_after_backward.",
            ),
            "training_step(dataloader_iter)": (
                "dataloader_iter" in inspect.signature(module.training_step).parameters,
                "Take a batch.",
            ),
            f"the callback {changers}, which changes the batch size,": (changers, "Remove it."),
        },
    )


class Strategy(lightning.strategies.DDPStrategy):  # type: ignore[misc]
    """Starts ranks as DDPStrategy does, and trains with a GradientReducer in place of DDP."""

    strategy_name = "samestep"

    def __init__(self, global_batch_size: int, maker: LoaderMaker, **options: Any) -> None:
        super().__init__(**options)
        self._global_batch, self._maker = global_batch_size, maker
        # Lightning's launcher is about to choose a thread count that depends on the ranks.
        self._threads_chosen = threads_are_chosen()
        self._seed: int | None = None
        self._reducer: GradientReducer | None = None
        self._during_run, self._quiet = ExitStack(), Quiet()
        #: The step's gradients, between training_step() and backward().
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        #: The samples of the batch that is being evaluated; None if samestep did not deal it.
        self._samples: int | None = None

    def setup(self, trainer: Any) -> None:
        module, connector = trainer.lightning_module, trainer._accelerator_connector
        hooks = {
            type(module): ["_on_before_batch_transfer"],
            connector: ["use_distributed_sampler"],
            lightning.strategies.DDPStrategy: [
                "configure_ddp",
                "process_dataloader",
                "batch_to_device",
            ],
        }
        check_framework(_WHO, _PACKAGE, TESTED, hooks)
        self._group = join(_WHO, None, self.root_device)
        if trainer.state.fn == "fit":
            _refuse_settings(trainer)
            trainer.accumulate_grad_batches = 1
        if self._seed is None:
            self._seed = self._group.gather(torch.initial_seed())[0]
        enter, transfer = self._during_run.enter_context, module._on_before_batch_transfer

        def unless_a_ticket(batch: Any, *args: Any, **kwargs: Any) -> Any:
            return batch if isinstance(batch, Ticket) else transfer(batch, *args, **kwargs)

        enter(repeatable_kernels(self.root_device, self._threads_chosen))
        if trainer.state.fn != "predict":
            enter(replaced(connector, use_distributed_sampler=False))
            enter(replaced(module, _on_before_batch_transfer=unless_a_ticket))
        super().setup(trainer)

    def configure_ddp(self) -> None:
        self._reducer = GradientReducer(self.model)

    def teardown(self) -> None:
        self._during_run.close()
        self._reducer, self._gradients = None, []
        super().teardown()

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        # A run without a seed of its own must go on with the one that it began with. At the end of
        # an epoch Lightning does not hand the loader its state, so the seed is taken from here.
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        for state in loop.get("combined_loader", [])[:1]:
            self._seed = int(state.get("samestep", state).get("seed", self._seed or 0))
        return checkpoint

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self.lightning_module.trainer
        if trainer.predicting or isinstance(dataloader, (StepLoader, RoundLoader)):
            return dataloader
        if not isinstance(dataloader, DataLoader):
            raise TypeError(
                f"{_WHO}: it shards DataLoaders; got a {type(dataloader).__name__}. "
                "Wrap the data in a plain DataLoader."
            )
        # Batches stay on the CPU, since the module's hooks decide how they move.
        seed = self._seed or 0
        if not trainer.training:
            return RoundLoader(self._maker.for_evaluation(dataloader, seed, _CPU))
        loader = self._maker(dataloader, seed, _CPU)
        return StepLoader(loader, self._global_batch, lambda: trainer.num_training_batches)

    def on_train_start(self) -> None:
        loaders = self.lightning_module.trainer.train_dataloader
        several = not isinstance(loaders, StepLoader)
        refuse_any(
            _WHO, {"more than one training loader": (several, "Join the datasets into one.")}
        )

    def _on_device(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """Does to a batch what Lightning's loop has done to its ticket."""
        batch = self.precision_plugin.convert_input(batch)
        batch = self.lightning_module._on_before_batch_transfer(
            batch, dataloader_idx=dataloader_idx
        )
        return super().batch_to_device(batch, None, dataloader_idx)

    def batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        self._samples = None
        if not isinstance(batch, Ticket):
            return super().batch_to_device(batch, device, dataloader_idx)
        if isinstance(redeemed := batch.redeem(), Step):
            key_device_too(self.root_device)
            # Its micro-batches move later, each under its key, since a hook may augment them.
            return redeemed
        batch, self._samples = redeemed
        return self._on_device(batch, dataloader_idx)

    def training_step(self, step: Step, *batch_idx: int) -> dict[str, Any]:
        module, logs = self.lightning_module, Logs(self.lightning_module)
        changed = module.trainer.accumulate_grad_batches != 1
        refuse_any(
            _WHO, {"a change of accumulate_grad_batches": (changed, "Set global_batch_size.")}
        )
        assert self._reducer is not None
        if (scaler := getattr(self.precision_plugin, "scaler", None)) is not None:
            # A scaler starts at its first use, which a rank without a micro-batch would not have.
            scaler.scale(torch.ones((), device=self.root_device))
        others: dict[str, Any] = {}
        with self._reducer.accumulate(step) as total:
            for number, batch in enumerate(total):
                part = step._parts[number]
                index = [own * step._layout.slots + part.slot for own in batch_idx]
                self._quiet.begin()
                with logs.noted(part.samples):
                    output = super().training_step(self._on_device(batch), *index)
                    scores = self._scores(output, others)
                self._quiet.end()
                total.backward(scores)
        logs.share(self._group, self, merge=True)
        # Lightning zeroes the gradients between this call and backward().
        self._gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
        for parameter, _ in self._gradients:
            parameter.grad = None
        means = {**others, **total.result}
        means["loss"] = means.pop(_UNSCALED, means["loss"])
        return means

    def _scores(self, output: Any, others: dict[str, Any]) -> dict[str, Any]:
        """Returns what the reducer takes of a step's output, and puts the rest in `others`."""
        if output is None:
            return {"loss": torch.zeros((), device=self.root_device), "weight": 0}
        scores = {}
        for name, value in (output if isinstance(output, Mapping) else {"loss": output}).items():
            if (
                name == "loss"
                or isinstance(value, (int, float))
                or (torch.is_tensor(value) and value.dim() == 0)
            ):
                scores[name] = value
            else:
                others.setdefault(name, value)
        if torch.is_tensor(loss := scores.get("loss")):
            scores[_UNSCALED] = loss
            scores["loss"] = self.precision_plugin.pre_backward(loss, self.lightning_module)
        return scores

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        self._gradients = []
        return self.precision_plugin.post_backward(closure_loss, self.lightning_module)

    def _evaluate(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        if self._samples is None:
            return step(*args, **kwargs)
        logs, output = Logs(self.lightning_module), None
        if self._samples > 0:
            with logs.noted(self._samples):
                output = step(*args, **kwargs)
        logs.share(self._group, self, merge=False)
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, *args, **kwargs)
