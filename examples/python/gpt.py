"""Pre-trains or fine-tunes a small GPT, with the same weights on any number of ranks.

python gpt.py --out a --steps 20
torchrun --nproc-per-node 3 gpt.py --out b --steps 7 && python gpt.py --out b --steps 20
torchrun --nproc-per-node 2 gpt.py --out c --steps 20 --fsdp
python gpt.py --out d --tokens corpus.bin
python gpt.py --out e --chats chats.jsonl --init d/checkpoint.samestep
python gpt.py --out a --replay 0 48
python gpt.py --out a --steps 30 --skip 0 264 --window 120
"""

import argparse
import json
import os
import sys
from itertools import accumulate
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


def chats(file: Path, tokenizer: Any) -> list[dict[str, list[int]]]:
    """Reads lines such as {"messages": [{"role": "user", "content": "Hi"}]}. Only what the
    assistant says gets labels."""
    documents = []
    for line in filter(str.strip, file.read_text("utf-8-sig").split("\n")):
        tokens: list[int] = []
        labels: list[int] = []
        for message in json.loads(line)["messages"]:
            role = tokenizer.encode(f"{message['role']}:\n")
            said = [*tokenizer.encode(message["content"]), tokenizer.eos_token_id]
            tokens += role + said
            labels += [-100] * len(role) + (
                said if message["role"] == "assistant" else [-100] * len(said)
            )
        documents.append({"input_ids": tokens, "labels": labels})
    return documents


def rows_of(options: argparse.Namespace, tokenizer: Any) -> samestep.Packed:
    if options.tokens:
        files = samestep.TokenFiles(options.tokens, options.dtype)
        return samestep.Packed(files, options.length, strategy="concat")
    if options.chats:
        return samestep.Packed(
            chats(options.chats, tokenizer),
            options.length,
            strategy="whole",
            too_long="truncate",
            pad_id=tokenizer.eos_token_id,
        )
    texts = options.data or [python_docs_as_parquet(options.out / "python-docs.parquet")]
    return samestep.Packed(tokenized(texts, tokenizer), options.length)


def loss_of(model: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean loss, weighted by the tokens that have labels."""
    return model(**batch).loss, (batch["labels"] != -100).sum()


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
        segments = loader.dataset.segments(row)
        ends = accumulate(segment.length for segment in segments)
        for segment, end in zip(segments, ends, strict=True):
            print(
                f"--- position {position + i}, document {segment.document}, from token "
                f"{segment.offset}"
            )
            print(tokenizer.decode(batch["input_ids"][i, end - segment.length : end]))


def train(loader: Any, model: Any, options: argparse.Namespace) -> None:
    if options.fsdp:
        shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    reducer = samestep.GradientReducer(model)
    checkpoint, done = options.out / "checkpoint.samestep", 0
    objects = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        done = samestep.load_checkpoint(checkpoint, **objects)["steps"]
    elif options.init:
        samestep.load_checkpoint(options.init, model=model)
    speaks = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0

    # Pre-training counts steps and not epochs, so there every step is whole.
    steps = loader.steps(
        options.global_batch, interleaved=options.fsdp, across_epochs=bool(options.tokens)
    )
    while done < options.steps:
        for step in steps:
            if [step.epoch, step.position] == options.skip:
                loader.seek(
                    loader.epoch, min(loader.position + options.window, len(loader.dataset))
                )
                continue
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
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--data", type=Path, nargs="+", help="Parquet files with a text column")
    data.add_argument("--tokens", type=Path, nargs="+", help="token files to pre-train on")
    data.add_argument("--chats", type=Path, help="a JSON Lines file of chats to fine-tune on")
    parser.add_argument("--dtype", help="that of raw token files, such as uint16")
    parser.add_argument(
        "--init", type=Path, help="a checkpoint whose weights a new run starts from"
    )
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
    parser.add_argument(
        "--skip", type=int, nargs=2, metavar=("EPOCH", "POSITION"), help="leave that step out"
    )
    parser.add_argument("--window", type=int, default=0, help="rows to leave out after that step")
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    plain = DataLoader(
        rows_of(options, tokenizer),
        options.batch_size,
        shuffle=True,
        collate_fn=samestep.PackedCollator(),
    )

    samestep.set_seed(0)
    with samestep.deterministic():
        loader = samestep.prepare(plain, seed=0, order="block" if options.tokens else "torch")
        if not options.replay:
            train(loader, make_model(tokenizer, options.length).to(loader.device), options)
            return
        if (checkpoint := options.out / "checkpoint.samestep").exists():
            samestep.load_checkpoint(checkpoint, loader=loader)  # It holds the run's changes.
        replay(loader, tokenizer, options.replay[0], options.replay[1], options.global_batch)


if __name__ == "__main__":
    main()
