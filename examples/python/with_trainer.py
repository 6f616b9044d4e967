"""Fine-tunes a language model: [torchrun ...] with_trainer.py FOLDER STEPS [MODEL]

MODEL is a name such as distilbert/distilgpt2. Without it, a tiny random model reads bytes. The text
is Python's own manual. Stop it at any time, and start it again on any number of ranks.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import samestep

folder, steps, name = sys.argv[1], int(sys.argv[2]), sys.argv[3:]

transformers.set_seed(0)
if name:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name[0])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name[0])
else:
    tokenizer = transformers.ByT5Tokenizer()
    size = {"n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=1, **size
    )
    model = transformers.GPT2LMHeadModel(config)

paragraphs = [part for text in topics.values() for part in text.split("\n\n") if len(part) > 200]
rows = [tokenizer(" ".join(part.split()), truncation=True, max_length=64) for part in paragraphs]
arguments = transformers.TrainingArguments(
    folder,
    max_steps=steps,
    per_device_train_batch_size=4,
    learning_rate=5e-5 if name else 3e-3,
    lr_scheduler_type="constant",
    logging_steps=5,
    save_steps=10,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
    dataloader_pin_memory=torch.cuda.is_available(),
)
trainer = transformers.Trainer(
    model,
    arguments,
    train_dataset=rows[16:],
    eval_dataset=rows[:16],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer = samestep.prepare(trainer, global_batch_size=24)
trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*/trainer_state.json")))

loss = trainer.evaluate()["eval_loss"]
digest = torch.ops.samestep.digest(torch.nn.utils.parameters_to_vector(model.parameters()))
print(f"loss {loss:.3f}, digest {int(digest) % 2**64:016x}\n", end="")
