"""Trains a small GPT on packed text, with the same weights on any number of ranks.

python gpt.py --out a --steps 20
torchrun --nproc-per-node 3 gpt.py --out b --steps 7 && python gpt.py --out b --steps 20
torchrun --nproc-per-node 2 gpt.py --out c --steps 20 --fsdp
python gpt.py --out a --replay 0 48
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import samestep

PYTHON_DOCS = Path("/usr/share/doc/python3.11/html/_sources")


def python_docs_as_parquet(path: Path) -> Path:
    """Python's documentation, a section to a row."""
    if not path.exists():
        files = sorted(PYTHON_DOCS.rglob("*.txt"))
        if not files:
            sys.exit(f"There is no text in {PYTHON_DOCS}. Install python3.11-doc, or pass --data.")
        sections = [text for file in files for text in file.read_text("utf-8").split("\n\n\n")]
        own = path.with_suffix(f".{os.getpid()}")  # Ranks may get here together.
        datasets.Dataset.from_dict({"text": sections}).to_parquet(own)
        own.replace(path)
    return path


def tokenized(files: list[Path], tokenizer: Any) -> Any:
    def tokenize(rows: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        ids = tokenizer([text or "" for text in rows["text"]], verbose=False)["input_ids"]
        return {"input_ids": [[*row, tokenizer.eos_token_id] if row else [] for row in ids]}

    text = datasets.load_dataset("parquet", data_files=[str(file) for file in files], split="train")
    if "text" not in text.column_names:
        sys.exit(f"The data needs a column named text; it has {text.column_names}.")
    return text.map(tokenize, batched=True, remove_columns=text.column_names)


def logits_of(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """A token attends only to the earlier tokens of its own document."""
    segments = batch["segment_ids"]
    visible = (segments[:, :, None] == segments[:, None, :]).tril()
    mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)[:, None]
    output = model(
        batch["input_ids"], position_ids=batch["position_ids"], attention_mask=mask, use_cache=False
    )
    logits: torch.Tensor = output.logits
    return logits


def loss_of(model: Any, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean loss, weighted by its tokens."""
    labels = batch["labels"][:, 1:].flatten()
    loss = torch.nn.functional.cross_entropy(logits_of(model, batch)[:, :-1].flatten(0, 1), labels)
    return loss, (labels != -100).sum()


def make_model(tokenizer: Any, length: int) -> Any:
    end = tokenizer.eos_token_id
    shape = {"n_positions": length, "n_embd": 64, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=len(tokenizer), bos_token_id=end, eos_token_id=end, **shape)
    )


def shard(model: Any) -> None:
    """Gives each rank a part of every parameter. A block is whole only while it computes."""
    if not torch.distributed.is_initialized():
        sys.exit("--fsdp needs a launcher. Start the script with torchrun.")
    mesh = init_device_mesh(model.device.type, (torch.distributed.get_world_size(),))
    for part in (*model.transformer.h, model):
        fully_shard(part, mesh=mesh)


def replay(loader: Any, tokenizer: Any, epoch: int, position: int, count: int | None) -> None:
    batch = loader.batch_at(epoch, position, count)
    for i, row in enumerate(loader.indices_at(epoch, position, count)):
        for number, segment in enumerate(loader.dataset.segments(row), 1):
            print(
                f"--- position {position + i}, document {segment.document}, from token "
                f"{segment.offset}"
            )
            print(tokenizer.decode(batch["input_ids"][i][batch["segment_ids"][i] == number]))


def train(loader: Any, model: Any, options: argparse.Namespace) -> None:
    if options.fsdp:
        shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    reducer = samestep.GradientReducer(model)
    checkpoint, done = options.out / "checkpoint.samestep", 0
    objects = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        done = samestep.load_checkpoint(checkpoint, **objects)["steps"]
    speaks = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0

    while done < options.steps:
        for step in loader.steps(options.global_batch, interleaved=options.fsdp):
            loss = reducer.backward(step, lambda batch: loss_of(model, batch))
            samestep.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            done += 1
            if speaks:
                print(f"step {done} epoch {step.epoch} position {step.position} loss {loss:.4f}")
            if done % 10 == 0 or done == options.steps:
                samestep.save_checkpoint(checkpoint, **objects, steps=done)
            if done == options.steps:
                break

    weights = [p.full_tensor() if options.fsdp else p for p in model.parameters()]
    digest = torch.ops.samestep.digest(torch.nn.utils.parameters_to_vector(weights))
    if speaks:
        print(f"digest {int(digest) % 2**64:016x}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, nargs="+", help="Parquet files with a text column")
    parser.add_argument("--out", type=Path, default=Path("build/gpt"))
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--global-batch", type=int, default=12)
    parser.add_argument("--fsdp", action="store_true", help="shard the model over the ranks")
    parser.add_argument(
        "--replay", type=int, nargs=2, metavar=("EPOCH", "POSITION"), help="print that step's text"
    )
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    files = options.data or [python_docs_as_parquet(options.out / "python-docs.parquet")]
    rows = samestep.Packed(tokenized(files, tokenizer), options.length)

    samestep.set_seed(0)
    with samestep.deterministic(threads=1):
        loader = samestep.prepare(DataLoader(rows, options.batch_size, shuffle=True), seed=0)
        if options.replay:
            replay(loader, tokenizer, options.replay[0], options.replay[1], options.global_batch)
        else:
            train(loader, make_model(tokenizer, options.length).to(loader.device), options)


if __name__ == "__main__":
    main()
