"""The transformers Trainer and Lightning, on a device."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import samestep
from accelerator import KINDS, kind, launches, on_devices, waits
from support import digest_of, need, on_ranks, rank, world

transformers, lightning = need("transformers"), need("lightning")


def llama(dropout):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "vocab_size": 11}
    config = transformers.LlamaConfig(num_attention_heads=2, attention_dropout=dropout, **sizes)
    return transformers.LlamaForCausalLM(config)


def rows():
    tokens = torch.randint(11, (128, 5), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row.masked_fill(row == 0, -100)} for row in tokens]


def folder():
    return Path(os.environ["FOLDER"])


class Meter:
    """Counts from the end of the third step to the end of the fourth."""

    def __init__(self):
        self.stack = ExitStack()

    def after(self, step):
        if step == 3:
            self.launched, self.waited = map(self.stack.enter_context, (launches(), waits()))
        elif step == 4:
            self.stack.close()


def trainer_of(model, meter=None, **settings):
    class Measuring(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            meter.after(state.global_step)

    if kind() == "sim":
        os.environ["ACCELERATE_TORCH_DEVICE"] = f"sim:{rank()}"
        torch.sim.set_device(rank())
    usual = {"per_device_train_batch_size": 2, "max_steps": 5, "save_strategy": "no"}
    usual.update(report_to="none", disable_tqdm=True, use_cpu=kind() == "sim" and world() > 1)
    arguments = transformers.TrainingArguments(folder() / "trainer", **{**usual, **settings})
    callbacks = [Measuring()] if meter else []
    trainer = transformers.Trainer(model, arguments, train_dataset=rows(), callbacks=callbacks)
    assert model.device.type == kind()
    return trainer


class Module(lightning.LightningModule):
    def __init__(self, model, meter=None):
        super().__init__()
        self.model, self.meter = model, meter

    def training_step(self, batch):
        self.log("loss", loss := self.model(**batch).loss)
        self.log("tokens", (batch["labels"] > 0).sum().float())
        return loss

    def on_train_batch_end(self, *_):
        assert self.device.type == kind()
        if self.meter:
            self.meter.after(self.global_step)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), foreach=True)


class Simulated(lightning.pytorch.accelerators.CPUAccelerator):
    def setup_device(self, device):
        torch.sim.set_device(device)

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("sim", index) for index in range(devices)]


def fit(module, strategy, steps=5, resume=None, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    machines = int(os.environ["LOCAL_WORLD_SIZE"]) < world()
    trainer = lightning.Trainer(
        accelerator=Simulated() if kind() == "sim" else "cuda",
        devices=1 if machines else world(),
        num_nodes=world() if machines else 1,
        strategy=strategy,
        max_steps=steps,
        gradient_clip_val=1,
        **dict.fromkeys(quiet, False),
        **options,
    )
    trainer.fit(module, DataLoader(rows(), 2, shuffle=True), ckpt_path=resume)
    return trainer


def strategy():
    backend = torch.distributed.Backend.default_device_backend_map[kind()]
    return samestep.LightningStrategy(16, seed=0, process_group_backend=backend)


def check_both_frameworks_train_and_resume():
    """The first call trains to the end and saves on the way. A later one resumes from there."""
    resumes, settings = (folder() / "found").exists(), {"save_strategy": "steps", "save_steps": 2}
    fitted = Module(llama(0.5))
    if resumes:
        fit(fitted, strategy(), resume=folder() / "lightning.ckpt")
    else:
        fit(Module(llama(0.5)), strategy(), 2).save_checkpoint(folder() / "lightning.ckpt")
        fit(fitted, strategy())
    trainer = samestep.prepare(trainer_of(llama(0.5), **settings), global_batch_size=16)
    trainer.train(str(folder() / "trainer/checkpoint-2") if resumes else None)
    found = repr((digest_of(trainer.model), digest_of(fitted)))
    if resumes:
        assert found == (folder() / "found").read_text()
    else:
        (folder() / "found").write_text(found)


@pytest.mark.parametrize("kind", KINDS, indirect=True)
def test_a_run_on_one_device_is_resumed_on_two(kind, tmp_path):
    for ranks in 1, 2:
        on_ranks(ranks, check_both_frameworks_train_and_resume, tmp_path)


def waits_of_the_model():
    """Those in 8 forward passes, which no trainer can spare it."""
    model, batch = llama(0).to(kind()), next(iter(DataLoader(rows(), 2)))
    batch = {name: column.to(kind()) for name, column in batch.items()}
    with waits() as waited:
        model(**batch, use_cache=False).loss.backward()
    return 8 * waited.total()


def check_the_trainer_launches_as_the_stock_one_and_waits_once():
    for clip in 1, 0:
        stock, ours = Meter(), Meter()
        settings = {"gradient_accumulation_steps": 8, "max_grad_norm": clip}
        trainer_of(llama(0), stock, **settings).train()
        samestep.prepare(trainer_of(llama(0), ours, **settings)).train()
        assert ours.launched.total() <= 1.10 * stock.launched.total(), (
            ours.launched - stock.launched
        )
        assert ours.waited.total() == waits_of_the_model() + 1, ours.waited
        assert kind() != "sim" or ("aten::_foreach_norm" in ours.launched) == (clip > 0)


def check_lightning_launches_as_the_stock_one_and_waits_once():
    stock, ours = Meter(), Meter()
    model = llama(0)
    model.config.use_cache = False
    device = torch.device(kind(), 0)
    alone = lightning.pytorch.strategies.SingleDeviceStrategy(device)

    class Stock(Module):
        def on_train_batch_end(self, outputs, batch, index):
            if index % 8 == 7:
                self.meter.after(self.global_step)

    fit(Stock(model, stock), alone, accumulate_grad_batches=8)
    fit(Module(model, ours), strategy())
    assert ours.launched.total() <= 1.10 * stock.launched.total(), ours.launched - stock.launched
    assert ours.waited.total() == waits_of_the_model() + 1, ours.waited


CHECKS = [
    check_the_trainer_launches_as_the_stock_one_and_waits_once,
    check_lightning_launches_as_the_stock_one_and_waits_once,
]


@on_devices({1: CHECKS})
def test_costs(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)
