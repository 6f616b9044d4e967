import gzip
import importlib
import json
import re
import subprocess
import sys
import time
from pydoc_data.topics import topics

import numpy as np
import pytest

from demo import Result, report
from samestep._cli.inspect import describe
from support import BUILD, ROOT, launcher, need, run, torchrun

EXAMPLES = ROOT / "examples/python"
GPT_IMPORTS = "transformers.models.gpt2.modeling_gpt2", "datasets"
TRAINER = BUILD / "examples/cpp/train"


def digest(*command):
    (found,) = set(re.findall(r"digest (\w{16})", run(*command).stdout))
    return found


@pytest.fixture
def digits(tmp_path):
    need("sklearn")
    importlib.import_module("export_digits").export(tmp_path / "digits")
    return tmp_path / "digits"


def test_the_demo(digits):
    output = run(sys.executable, ROOT / "scripts/demo.py", TRAINER, "--data", digits).stdout
    rows = re.findall(r"([\d.]+)%  (\w{16})", output)
    assert [digest == rows[0][1] for _, digest in rows] == [True, True, True, True, False]
    assert float(rows[0][0]) > 95
    assert f"`{rows[0][1]}`" in (ROOT / "README.md").read_text()


def test_the_demo_fails_when_digests_differ():
    assert report([Result("run", "1", 1.0, digest) for digest in "aaba"]) == 1


def test_the_trainer_takes_gzip_no_warm_up_and_torchrun(digits, tmp_path):
    flags = ["--data", digits, "--epochs", 1, "--warm-up", 0]
    plain = run(TRAINER, *flags, "--out", tmp_path / "a").stdout
    assert "nan" not in plain
    for file in list(digits.iterdir()):
        file.with_name(f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    assert (
        run(*torchrun(2, "--no-python"), TRAINER, *flags, "--out", tmp_path / "b").stdout == plain
    )
    file.with_name(f"{file.name}.gz").write_bytes(
        file.with_name(f"{file.name}.gz").read_bytes()[:-40]
    )
    assert "cut off" in run(TRAINER, *flags, status=1).stderr
    assert "--timeout must be" in run(TRAINER, "--timeout", "x", status=1).stderr


def test_ddp_resumes(tmp_path):
    script = [*launcher(2), EXAMPLES / "ddp.py"]
    assert "of 1000 correct" in run(*script, tmp_path / "resumed", 1).stdout
    assert digest(*script, tmp_path / "resumed", 2) == digest(*script, tmp_path / "whole", 2)


def test_any_world_size(tmp_path):
    script = EXAMPLES / "any_world_size.py"
    halfway = digest(*launcher(3), script, tmp_path / "resumed", 1)
    assert (
        digest(sys.executable, script, tmp_path / "resumed", 2)
        == digest(sys.executable, script, tmp_path / "whole", 2)
        != halfway
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gan.py", "contrastive.py"])
def test_equal_weights_on_any_ranks_and_across_a_kill(name, tmp_path):
    script, killed = EXAMPLES / name, tmp_path / "killed"
    whole = digest(sys.executable, script, tmp_path / "whole", 3)
    assert digest(*launcher(2), script, tmp_path / "two", 3) == whole
    with subprocess.Popen([sys.executable, script, killed, "3"]) as process:
        while not killed.exists() and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    resumed = run(*launcher(3), script, killed, 3).stdout
    assert "epoch 3" in resumed and set(re.findall(r"digest (\w{16})", resumed)) == {whole}


@pytest.mark.parametrize(
    ("name", "package", "halfway", "end"),
    [
        ("accelerate", "accelerate", 1, 2),
        ("lightning", "lightning", 9, 17),
        ("trainer", "transformers", 10, 12),
    ],
)
def test_each_frameworks_example_resumes_on_other_ranks(name, package, halfway, end, tmp_path):
    need(package)
    script = EXAMPLES / f"with_{name}.py"
    output = run(
        *launcher(2, package + ".trainer" * (name == "trainer")),
        script,
        tmp_path / "resumed",
        halfway,
    ).stdout
    assert name != "accelerate" or "101 samples, 101 distinct" in output
    whole = digest(sys.executable, script, tmp_path / "whole", end)
    assert (
        digest(sys.executable, script, tmp_path / "resumed", end) == whole and whole not in output
    )


def test_a_prepared_loader_resumes_under_lightnings_own_strategy(tmp_path):
    need("lightning")
    script = [*launcher(2, "lightning"), ROOT / "tests/python/programs/lightning_recipe.py"]
    run(*script, tmp_path / "resumed", 13)
    assert digest(*script, tmp_path / "resumed", 27) == digest(*script, tmp_path / "whole", 27)


@pytest.fixture
def gpt(tmp_path):
    """The example's module and flags, with a small tokenizer of its own in place of GPT-2's."""
    transformers, tokenizers = need("transformers"), need("tokenizers")
    texts = [part for text in topics.values() for part in text.split("\n\n")][:300]
    need("datasets").Dataset.from_dict({"text": texts}).to_parquet(str(tmp_path / "text.parquet"))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 500, special_tokens=["<end>"], show_progress=False)
    tokenizer.save(str(tmp_path / "bpe.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "bpe.json"), eos_token="<end>"
    )
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    return (
        tokenizer,
        texts,
        ["--data", tmp_path / "text.parquet", "--tokenizer", tmp_path / "tokenizer"],
    )


def test_gpt_runs_resumed_differently_end_alike_and_replay(gpt, tmp_path):
    _, texts, flags = gpt

    def train(ranks, name, steps, *more):
        return digest(
            *launcher(ranks, *GPT_IMPORTS),
            EXAMPLES / "gpt.py",
            *flags,
            "--out",
            tmp_path / name,
            "--steps",
            steps,
            *more,
        )

    assert train(1, "a", 2) != train(2, "b", 3, "--fsdp")
    assert train(2, "a", 5) == train(1, "b", 5)
    output = run(
        sys.executable, EXAMPLES / "gpt.py", *flags, "--out", tmp_path, "--replay", 3, 12
    ).stdout
    shown = re.findall(
        r"--- position (\d+), document (\d+), from token \d+\n(.*?)\n(?=--- position|\Z)",
        output,
        re.DOTALL,
    )
    assert {int(position) for position, _, _ in shown} == set(range(12, 24))
    assert all(
        text.removesuffix("<end>").strip("\ufffd") in texts[int(document)]
        for _, document, text in shown
    )


def test_gpt_pretrains_on_token_files_and_fine_tunes_on_chats(gpt, tmp_path):
    tokenizer, texts, flags = gpt
    np.save(
        tmp_path / "tokens.npy", np.array(tokenizer.encode("".join(texts[:12]))[:700], np.uint16)
    )
    turns = [[("user", text[:40]), ("assistant", text[40:90])] for text in texts[:30]]
    lines = [
        json.dumps({"messages": [{"role": r, "content": c} for r, c in chat]}) for chat in turns
    ]
    (tmp_path / "chats.jsonl").write_text("\ufeff" + "\r\n".join(lines) + "\r\n\r\n", "utf-8")
    script = EXAMPLES / "gpt.py", *flags[2:], "--length", 64, "--global-batch", 4

    def pretrain(ranks, name):
        options = "--tokens", tmp_path / "tokens.npy", "--steps", 4, "--skip", 0, 4, "--window", 2
        return digest(
            *launcher(ranks, *GPT_IMPORTS),
            *script,
            *options,
            "--out",
            tmp_path / name,
        )

    assert pretrain(1, "a") == pretrain(2, "b")
    start = tmp_path / "a/checkpoint.samestep"
    state = describe(start)["loaders"]["loader"]
    assert (state["epoch"], state["position"]) == (1, 11)
    assert state["changes"][1] == "epoch 0, position 8: seek to epoch 0, position 10"
    options = "--chats", tmp_path / "chats.jsonl", "--init", start, "--steps", 2
    assert "step 2 " in run(sys.executable, *script, *options, "--out", tmp_path / "c").stdout
