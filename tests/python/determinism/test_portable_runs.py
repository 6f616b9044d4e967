"""Whole models, loaders and resumed runs have the same bits on any CPU and thread count."""

import json
import pickle
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import samestep
import stock_models
from support import ROOT, need, refused, run, slowly, torch_threads

HERE = Path(__file__).parent
row = pytest.mark.row
on_x86 = pytest.mark.skipif(
    " avx2" not in Path("/proc/cpuinfo").read_text(), reason="it needs a CPU with AVX2"
)
with_qemu = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="it needs Debian's qemu-user on x86",
)
CPUS = {"Intel": "Haswell-v4", "AMD": "EPYC-Rome", "without FMA": "Nehalem"}


def python(*arguments, cpu=None, width=None):
    emulator = ["qemu-x86_64", "-cpu", CPUS[cpu]] if cpu else []
    variables = {"ATEN_CPU_CAPABILITY": width} if width else {}
    # A fork of the tests' server would run on this CPU.
    variables |= {"SAMESTEP_TEST_SERVERS": ""} if cpu else {}
    output = run(*emulator, sys.executable, *arguments, timeout=3000, **variables).stdout
    return json.loads(output.splitlines()[-1])


@cache
def digest_here(name):
    for package in ("transformers", "torchvision", "diffusers"):
        need(package)
    with torch_threads(1):
        return stock_models.digest_of(name)


@row("another CPU, vector width or thread count")
@pytest.mark.parametrize("name", stock_models.MODELS)
def test_a_stock_model_has_one_digest_on_any_number_of_threads(name):
    expected = digest_here(name)
    for threads in (2, 7):
        with torch_threads(threads):
            assert stock_models.digest_of(name) == expected


@on_x86
@pytest.mark.parametrize("width", ["default", "avx2"])
def test_and_on_each_vector_width(width):
    expected = {name: digest_here(name) for name in stock_models.MODELS}
    assert python(HERE / "stock_models.py", 2, width=width) == expected


@with_qemu
@pytest.mark.parametrize(
    ("cpu", "all_models"),
    [
        ("Intel", False),
        ("AMD", False),
        slowly("without FMA", False),
        slowly("Intel", True),
        slowly("AMD", True),
    ],
)
def test_and_on_each_vendors_cpu(cpu, all_models):
    names = stock_models.MODELS if all_models else ["plain"]
    expected = {name: digest_here(name) for name in names}
    assert python(HERE / "stock_models.py", 1, *names, cpu=cpu) == expected


@on_x86
@pytest.mark.parametrize("most", [1, slowly(20)])
def test_each_op_that_is_not_native_has_the_same_bits_with_the_narrowest_vectors(most, monkeypatch):
    """This also checks the ops for which torch's own kernel is trusted."""
    need("expecttest")
    # Some of torch's samples come in the sequence of a set of strings.
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(python, HERE / "op_samples.py", threads, most, width=width)
            for threads, width in ((1, None), (3, "default"))
        ]
    wide, plain = (one.result() for one in runs)
    assert len(wide) > 800 and wide.keys() == plain.keys()
    assert not (differing := [name for name in wide if wide[name] != plain[name]]), differing


@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "bert", "vit", "convnext", "resnet", "mobilenet"]
)
def test_a_samples_result_does_not_depend_on_its_batch(name):
    need("transformers"), need("torchvision")
    with samestep.deterministic(portable=True), torch.no_grad():
        model = stock_models.MODELS[name]()[0].eval()
        text = name in ("gpt2", "llama", "bert")
        batch = torch.randint(3, 300, (9, 40)) if text else torch.randn(9, 3, 32, 32)
        whole, *parts = (
            getattr(y := model(x), "logits", y) for x in (batch, *batch.split([1, 3, 5]))
        )
    assert whole.equal(torch.cat(parts))


@pytest.mark.parametrize("name", ["llama", "resnet", "lstm"])
def test_a_model_under_autocast_agrees_with_float32(name):
    need("transformers"), need("torchvision")
    with samestep.deterministic(portable=True):
        wide, narrow = (
            stock_models.train(name, dtype=dtype)[1] for dtype in (None, torch.bfloat16)
        )
    assert not wide.equal(narrow) and wide.allclose(narrow, rtol=0.03)


def test_native_ops_are_listed_or_refused():
    x = torch.rand(9)
    with samestep.deterministic() as outer:
        x.lgamma(), x.exp(), x.sort(), x.long().sum()
        with samestep.deterministic() as inner:
            x.double().exp()
        with samestep.deterministic(portable=True), samestep.deterministic():
            with pytest.raises(RuntimeError, match=r"aten::digamma has no portable.*portable=True"):
                x.digamma()
            with samestep.deterministic(portable=False):
                x.i0()
    assert inner.native_ops == ["aten::exp"]
    assert outer.native_ops == ["aten::digamma", "aten::exp", "aten::lgamma"]
    with pytest.raises(TypeError, match="portable"):
        samestep.deterministic(portable="yes")


def test_only_native_ops_and_torchs_kernels_get_one_thread():
    seen = []

    @torch.library.custom_op("test_portable::threads", mutates_args=(), device_types="cpu")
    def threads(x: torch.Tensor) -> torch.Tensor:
        seen.append(torch.get_num_threads())
        return x.clone()

    with torch_threads(3):
        with samestep.deterministic() as guard:
            threads(torch.ones(1))
            seen.append(torch.get_num_threads())
            with samestep.deterministic(portable=False):
                seen.append(torch.get_num_threads())
        assert seen == [1, 3, 1] and torch.get_num_threads() == 3
    assert guard.native_ops == ["test_portable::threads"]


def test_torchs_kernels_are_back_after_a_guard():
    x = torch.randn(300, 300)
    with torch_threads(1):
        before = x @ x.erf()
        with samestep.deterministic():
            ours = x @ x.erf()
        with samestep.deterministic(portable=False):
            assert (x @ x.erf()).equal(before)
        assert (x @ x.erf()).equal(before) and not ours.equal(before)


def test_torchs_own_transformer_is_evaluated_with_portable_kernels():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(2, 5, 16)
    with torch.no_grad():
        with samestep.deterministic(portable=True):
            ours = layer(x)
        torch.testing.assert_close(ours, layer(x))
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.slow
def test_compiled_code_is_native_and_does_not_depend_on_the_thread_count():
    x, results = torch.randn(1 << 20), set()
    for threads in (1, 3):
        torch.compiler.reset()
        with torch_threads(threads), samestep.deterministic() as guard:
            results.add(torch.compile(lambda x: x.sin().sum())(x).item())
        assert "torch.compile" in guard.native_ops
    assert len(results) == 1


# Loaders


def draws():
    """Bernoulli draws are quite different with the two kinds of kernels."""
    return torch.empty(24).bernoulli_(0.5)


class Drawn(Dataset):
    def __init__(self, shift=0):
        self.shift = shift

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return draws() + index + self.shift


class DrawnRows(IterableDataset):
    def __iter__(self):
        return (draws() + index for index in range(12))


LOADERS = {
    "samples": lambda **more: DataLoader(Drawn(), 2, shuffle=True, **more),
    "stream": lambda **more: DataLoader(DrawnRows(), 2, **more),
    "sampler": lambda **more: DataLoader(range(12), 2, sampler=Racing(), **more),
}


class Racing:
    """Its order comes from exponential draws, which are quite different too."""

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(torch.empty(12).exponential_().argsort().tolist())


def prepared(kind, portable, **more):
    with samestep.deterministic(portable=portable):
        return samestep.prepare(LOADERS[kind](**more), seed=3, device="cpu")


def rows(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_keeps_the_kernels_that_it_was_prepared_with(kind):
    expected = {portable: rows(prepared(kind, portable)) for portable in (False, True)}
    assert expected[False] != expected[True]
    assert rows(samestep.prepare(LOADERS[kind](), seed=3, device="cpu")) == expected[False]
    for portable in (False, True):
        with samestep.deterministic(portable=not portable):
            loader = prepared(kind, portable)
            assert rows([loader.batch_at(0, 4)]) == expected[portable][2:3]
            assert rows(pickle.loads(pickle.dumps(loader))) == rows(loader) == expected[portable]
            assert rows(prepared(kind, portable, num_workers=1)) == expected[portable]


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("more", [{}, {"num_workers": 1, "persistent_workers": True}], ids=len)
def test_a_loaded_state_decides(kind, portable, more):
    first, second = prepared(kind, portable), prepared(kind, not portable, **more)
    list(islice(first, 2)), next(iter(second))
    state = first.state_dict()
    assert (state["version"] == 4) == (state.get("kernels") == "portable") == portable
    second.load_state_dict(state)
    assert second.state_dict() == state
    assert [rows(second), rows(second)] == [rows(first), rows(first)]


def test_a_state_with_other_kernels_still_refuses_other_data_and_changes_nothing():
    with samestep.deterministic():
        loader = samestep.prepare(DataLoader(Drawn(1), 2, shuffle=True), seed=3, device="cpu")
    before = loader.batch_at(0, 0)
    with refused("other data"):
        loader.load_state_dict(prepared("samples", False).state_dict())
    with refused('kernels must be "portable"'):
        loader.load_state_dict({**loader.state_dict(), "kernels": "fast"})
    assert next(iter(loader)).equal(before)


def test_a_stored_state_of_version_4_goes_on():
    stored = json.loads((ROOT / "tests/data/v4/state.json").read_text())
    (loader := prepared("samples", False)).load_state_dict(stored["state"])
    assert [int(torch.ops.samestep.digest(batch)) for batch in loader] == stored["digests"]


def test_the_native_ops_of_workers_are_listed():
    loader = prepared("samples", False, num_workers=1)
    with samestep.deterministic(portable=True) as guard:
        list(loader)
    assert guard.native_ops == ["aten::bernoulli_"]


# Resuming

RUN = """
import json, sys, warnings, torch, samestep
from itertools import islice
from torch import nn
from test_portable_runs import prepared
path, threads, steps, kind = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
torch.set_num_threads(threads)
guard = samestep.deterministic(portable=False if kind == "torch" else None)
with guard, warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    samestep.set_seed(0)
    model = nn.Sequential(nn.Linear(24, 300), nn.GELU(), nn.Dropout(), nn.LayerNorm(300))
    objects = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    objects["loader"] = prepared("samples", None)
    reducer = samestep.GradientReducer(model)
    if len(sys.argv) > 5:
        samestep.load_checkpoint(path, **objects)
    last = torch.lgamma if kind == "native" else torch.sin
    for step in islice(objects["loader"].steps(4, across_epochs=True), steps):
        reducer.backward(step, lambda batch: last(model(batch).abs() + 1).mean())
        samestep.clip_grad_norm_(model.parameters(), 0.01)
        objects["optimizer"].step()
    samestep.save_checkpoint(path, **objects)
digest = torch.ops.samestep.digest(torch.nn.utils.parameters_to_vector(model.parameters()))
said = [str(w.message) for w in caught if "samestep" in str(w.message)]
print(json.dumps([int(digest), said, guard.native_ops]))
"""


def environment_of(path):
    output = run(sys.executable, "-m", "samestep", "inspect", "--json", path).stdout
    return json.loads(output)["environment"]


@on_x86
def test_a_resume_on_another_cpu_is_exact_and_quiet(tmp_path):
    whole = python("-c", RUN, tmp_path / "whole", 1, 5, "portable")
    python("-c", RUN, path := tmp_path / "run", 2, 2, "portable")
    assert python("-c", RUN, path, 3, 3, "portable", "resume", width="default") == whole
    assert whole[1:] == [[], []]
    saved = environment_of(path)
    assert saved["kernels"] == "portable" and not {"cpu", "cpu_model", "threads"} & set(saved)


@on_x86
@row("an op without a portable kernel, after a resume on another CPU")
def test_it_warns_if_a_native_op_ran(tmp_path):
    python("-c", RUN, path := tmp_path / "run", 1, 2, "native")
    assert environment_of(path)["cpu_model"].split()[0] in Path("/proc/cpuinfo").read_text()
    assert python("-c", RUN, path, 3, 1, "native", "resume")[1] == []
    (warning,) = python("-c", RUN, path, 1, 1, "native", "resume", width="default")[1]
    assert "cpu is AVX" in warning and "aten::lgamma" in warning


@with_qemu
@pytest.mark.slow
def test_torchs_kernels_warn_of_another_vendor(tmp_path):
    python("-c", RUN, path := tmp_path / "run", 1, 2, "torch", cpu="Intel")
    said = python("-c", RUN, path, 1, 1, "torch", "resume", cpu="AMD")[1]
    assert any("cpu_model is GenuineIntel" in one and "AuthenticAMD" in one for one in said)


LATE = """
import sys, torch, samestep
from support import loud
from test_portable_runs import prepared
model, loader = torch.nn.Linear(24, 1), prepared("samples", False)
with samestep.deterministic(portable=False):
    samestep.save_checkpoint(sys.argv[1], model=model, loader=loader)
samestep.load_checkpoint(sys.argv[1], model=model, loader=loader)
with loud(r"kernels is torch, and this run's is portable.*deterministic.portable=False"):
    for step in loader.steps(4):
        samestep.GradientReducer(model).backward(step, lambda batch: model(batch).mean())
"""


def test_a_run_with_torchs_kernels_is_warned_even_if_it_loads_before_its_reducer(tmp_path):
    run(sys.executable, "-c", LATE, tmp_path / "run")


FRAMEWORKS = """
import json, os, sys, torch, samestep, stock_models
from torch.utils.data import DataLoader
os.environ["OMP_NUM_THREADS"] = sys.argv[2]  # Otherwise Lightning chooses.
torch.set_num_threads(int(sys.argv[2]))
with samestep.deterministic(portable=True):
    samestep.set_seed(0)
    model, rows = stock_models.MODELS["gpt2"]()[0], torch.randint(3, 300, (16, 24))
data, threads = [{"input_ids": row, "labels": row} for row in rows], set()
model.register_forward_hook(lambda *_: threads.add(torch.get_num_threads()))
if sys.argv[1] == "transformers":
    from transformers import Trainer, TrainingArguments
    options = {"per_device_train_batch_size": 2, "max_steps": 3, "use_cpu": True}
    arguments = TrainingArguments(sys.argv[3], save_steps=2, logging_steps=1, **options)
    samestep.prepare(Trainer(model, arguments, train_dataset=data), global_batch_size=4).train()
else:
    import lightning
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch).loss, on_epoch=True)
            return loss
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
    (module := Module()).model = model
    strategy = samestep.LightningStrategy(global_batch_size=4)
    options = {"max_steps": 3, "gradient_clip_val": 0.1, "default_root_dir": sys.argv[3]}
    lightning.Trainer(strategy=strategy, **options).fit(module, DataLoader(data, 2, shuffle=True))
digest = torch.ops.samestep.digest(torch.nn.utils.parameters_to_vector(model.parameters()))
print("\\n", json.dumps([int(digest), json.loads(torch.ops.samestep._platform()), *threads]))
"""


@pytest.mark.parametrize("package", ["transformers", "lightning"])
def test_the_frameworks_use_all_threads_and_no_native_op(package, tmp_path):
    need(package), need("transformers")
    one, three = (python("-c", FRAMEWORKS, package, n, tmp_path / str(n)) for n in (1, 3))
    assert one[0] == three[0] and (one[2:], three[2:]) == ([1], [3])
    assert three[1]["kernels"] == "portable" and "native_ops" not in three[1]
