"""What `make test-gpu` checks besides the kernels. With the CPU as the device, it is a rehearsal.

Two ranks share a lone GPU by posing as two machines, which NCCL then joins through loopback.
"""

import json
import os
import re
import struct
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import samestep
import sharding
from ranks import ranks
from samestep._native import ops
from support import (
    BUILD,
    DEVICES,
    ROOT,
    Noisy,
    digest_of,
    loss_of,
    make_model,
    on_ranks,
    rank,
    shuffled,
    world,
)
from test_reducer import one_step, weighted_step

#: Makes a rank the only one of its machine, where there are too few GPUs for all.
APART = {
    "LOCAL_RANK": "0",
    "LOCAL_WORLD_SIZE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}


def printed_digest(count, device, *command):
    if device == "cuda" and torch.cuda.device_count() < count:
        command = (
            "sh",
            "-c",
            'NCCL_HOSTID=$RANK exec env "$@"',
            "sh",
            *map("=".join, APART.items()),
            *command,
        )
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    with ranks(command, count, hidden) as processes:
        output = "".join(process.communicate(timeout=300)[0] for process in processes)
        assert [process.returncode for process in processes] == [0] * count, output
    (found,) = set(re.findall(r"digest (\w{16})", output))
    return found


@pytest.mark.parametrize("device", DEVICES)
def test_the_cpp_trainer_ends_alike_on_one_rank_and_on_two(device, tmp_path):
    for split in ("train", "t10k"):  # Noise, so that it needs no scikit-learn.
        for kind, shape in (("images-idx3", (300, 8, 8)), ("labels-idx1", (300,))):
            header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
            values = bytes(torch.randint(10, shape).flatten().tolist())
            (tmp_path / f"{split}-{kind}-ubyte").write_bytes(header + values)
    trainer = BUILD / "examples/cpp/train", "--data", tmp_path, "--device", device, "--epochs", 2
    one, two = (printed_digest(n, device, *trainer, "--out", tmp_path / str(n)) for n in (1, 2))
    assert one == two


@pytest.mark.gpu
def test_the_python_trainer_ends_alike_on_one_rank_and_on_two(tmp_path):
    trainer = sys.executable, ROOT / "examples/python/any_world_size.py"
    one, two = (printed_digest(n, "cuda", *trainer, tmp_path / str(n), 2) for n in (1, 2))
    assert one == two


def joined():
    """Starts the process group under a guard that stays on, and returns this rank's device."""
    kind = os.environ["DEVICE"]
    if kind == "cuda" and torch.cuda.device_count() < world():
        os.environ.update(APART, NCCL_HOSTID=str(rank()))
    if not dist.is_initialized():
        samestep.deterministic(stand_ins="all").__enter__()
    return samestep.prepare(DataLoader(range(4)), device=kind, timeout=120).device


def trained(device, group, build, **options):
    loader = sharding.loader_of(group, device=device)
    return sharding.train(build(sharding.net().to(device)), loader, group, **options)


def check_the_reducer_and_fsdp_give_the_bits_of_one_rank():
    device = joined()
    expected = trained(device, dist.new_subgroups(1)[0], lambda model: model, interleaved=False)
    sharding.assert_same(trained(device, None, lambda model: model, interleaved=False), expected)
    mesh = init_device_mesh(device.type, (world(),))
    sharding.assert_same(trained(device, None, partial(sharding.shard, mesh=mesh)), expected)
    if device.type == "cuda":
        assert dist.group.WORLD.bound_device_id == device
        # A group of the user's own, with NCCL alone.
        own = dist.new_group(backend="nccl")
        sharding.assert_same(trained(device, own, lambda model: model, interleaved=False), expected)


def check_metrics_from_different_kinds_of_device():
    loader = samestep.prepare(DataLoader(range(7), 2), device=joined())
    seen = [loader.gather_for_metrics(batch.cpu() if rank() else batch) for batch in loader]
    assert torch.cat(seen).tolist() == list(range(7))
    assert seen[0].device == (torch.device("cpu") if rank() else loader.device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "check",
    [
        check_the_reducer_and_fsdp_give_the_bits_of_one_rank,
        check_metrics_from_different_kinds_of_device,
    ],
)
def test_on_two_ranks(check, device, monkeypatch):
    monkeypatch.setenv("DEVICE", device)
    if device == "cpu":
        monkeypatch.setenv("SAMESTEP_TEST_STRICT", "1")
    on_ranks(2, check)


@pytest.mark.parametrize("device", DEVICES)
def test_a_resume_gets_the_devices_generator_back_and_is_verified(device, tmp_path, caplog):
    def train(resumes):
        model, loader = make_model().to(device), shuffled(Noisy(20), 2, device=device)
        optimizer, reducer = torch.optim.Adam(model.parameters()), samestep.GradientReducer(model)
        objects = {"model": model, "optimizer": optimizer, "loader": loader}

        def loss(batch):
            value = loss_of(model, batch)
            # On a GPU the hook runs on autograd's own thread, in the middle of the step.
            if loader.position == 8 and not resumes:
                value.register_hook(lambda _: samestep.save_checkpoint(tmp_path / "run", **objects))
            return value

        if resumes:
            samestep.load_checkpoint(tmp_path / "run", **objects)
        for step in loader.steps(4):
            reducer.backward(step, loss)
            optimizer.step()
            model[0].bias.data += torch.randn((), device=device)
        return digest_of(model)

    with samestep.deterministic(), caplog.at_level("INFO", "samestep"):
        assert train(resumes=False) == train(resumes=True)
    assert ["the 4 steps" in line for line in caplog.messages] == [True]


@pytest.mark.gpu
def test_each_gpu_of_a_model_has_its_generator_keyed():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    stages = [nn.Linear(1, 1).cuda(i) for i in (1, 0)]

    def draws(seed):
        def loss(_):
            seen.extend(torch.rand(4, device=stage.weight.device).tolist() for stage in stages)
            return stages[0].weight.sum()

        torch.manual_seed(seed)
        seen = []
        samestep.GradientReducer(stages).backward(one_step(range(1)), loss)
        return seen

    first = draws(0)
    assert first == draws(1) and first[0] != first[1]


@pytest.mark.gpu
def test_checkpoints_and_traces_record_tf32_and_the_libraries(tmp_path, monkeypatch):
    model = nn.Linear(1, 1).cuda()
    assert {"tf32_matmul", "cudnn", "cublas", "nccl"} <= json.loads(ops._settings()).keys()
    samestep.save_checkpoint(tmp_path / "checkpoint", model=model)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    with pytest.warns(samestep.ReproducibilityWarning, match="tf32_matmul is off"):
        samestep.load_checkpoint(tmp_path / "checkpoint", model=model)


def waits_in(function, recwarn):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        recwarn.clear()
        function()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in recwarn)


@pytest.mark.gpu
def test_a_step_waits_for_the_gpu_once(recwarn):
    torch.testing.assert_close(weighted_step(None, "cuda"), weighted_step(None), check_device=False)
    model, ones = nn.Linear(4, 1).cuda(), torch.ones(4, device="cuda")
    reducer, step = samestep.GradientReducer(model), one_step(range(8))

    def loss(_):
        return {"loss": model(ones).sum(), "weight": ones.sum(), "n": 1}

    assert waits_in(lambda: reducer.backward(step, loss), recwarn) == 1


@pytest.mark.gpu
def test_a_traced_step_waits_for_the_gradients_and_for_the_weights(tmp_path, recwarn):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(50))).cuda()
    optimizer, ones = torch.optim.SGD(model.parameters()), torch.ones(4, device="cuda")

    def step():
        model(ones).sum().backward()
        optimizer.step()

    with samestep.trace(tmp_path):
        step()
        assert waits_in(step, recwarn) == 2


@pytest.mark.gpu
def test_digests_and_loading_on_a_gpu():
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.complex128):
        tensor = torch.randn(5, 7).to(dtype).t()
        assert (
            torch.ops.samestep.digest(tensor.cuda()).item()
            == torch.ops.samestep.digest(tensor).item()
        )
    plain = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.ones(64, 8)), 8, True, pin_memory=True
    )
    loader = samestep.prepare(plain)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(batch[0].is_cuda for batch in loader)
    finally:
        torch.cuda.set_sync_debug_mode("default")
