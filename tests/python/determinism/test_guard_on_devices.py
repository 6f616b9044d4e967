"""The guard, stand-ins, traces and the choice of a device."""

import json
import os
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import samestep
from accelerator import kind, launches, on_devices, own_device
from samestep._cli.main import main
from samestep._native import ops
from support import on_ranks, rank, refused, world


def check_stand_ins_replace_the_devices_kernels():
    image = torch.randn(1, 2, 8, 8)

    def gradient(device):
        leaf = image.to(device, copy=True).requires_grad_()
        F.adaptive_avg_pool2d(leaf, 3).square().sum().backward()
        F.interpolate(leaf, 11, mode="bicubic").square().sum().backward()
        return leaf.grad.cpu()

    def native(names):
        return [
            name for name in names if "backward" in name and ("pool" in name or "cubic" in name)
        ]

    with launches() as launched:
        gradient(device := own_device())
    assert kind() != "sim" or len(native(launched)) == 2
    with samestep.deterministic(), launches() as launched:
        found = gradient(device)
    assert not native(launched)
    torch.testing.assert_close(found, gradient("cpu"))


def check_training_raises_at_a_nondeterministic_kernel():
    model = nn.Linear(1, 1).to(device := own_device())
    step, index = next(iter(samestep.prepare(DataLoader(range(1))).steps(1))), torch.zeros(2).long()

    def loss(_):
        torch.zeros(1, device=device).put_(index.to(device), torch.ones(2, device=device))
        return model.bias.sum()

    with samestep.deterministic(stand_ins=None), pytest.raises(RuntimeError, match="put_"):
        samestep.GradientReducer(model).backward(step, loss)


def verdict(run):
    """That on the traces of `run(0)` and `run(1)`."""
    folders = [Path(os.environ["FOLDER"], f"{run.__name__}-{number}") for number in range(2)]
    for number, folder in enumerate(folders):
        torch.manual_seed(0)
        model = nn.Linear(8, 8).to(kind())
        with samestep.deterministic(), samestep.trace(folder, "op"):
            run(model, number).sum().backward()
            torch.optim.SGD(model.parameters()).step()
    return main(["diff", *map(str, folders)])


def check_a_trace_tells_a_generator_that_has_no_seed():
    def seeded(model, number):
        return F.dropout(model(torch.ones(8, device=kind())))

    def unseeded(model, number):
        torch.get_device_module().manual_seed_all(number)
        return seeded(model, number)

    own_device()
    assert (verdict(seeded), verdict(unseeded)) == (0, 1)


def fake_efficient_attention():
    """As CUDA's kernel does without dropout, it returns seeds that it has never written."""
    garbage = iter(range(100))

    @torch.library.impl("aten::_scaled_dot_product_efficient_attention", "PrivateUse1")
    def forward(q, k, v, *_, **__):
        return v.clone(), q[..., 0].clone(), *(torch.tensor(next(garbage)) for _ in range(2))

    @torch.library.impl("aten::_scaled_dot_product_efficient_attention_backward", "PrivateUse1")
    def backward(gradient, *_, **__):
        return gradient * 0, gradient * 0, gradient.clone(), gradient * 0


def check_the_unused_seeds_of_attention_are_no_difference():
    def attention(model, number):
        x = model(torch.ones(1, 1, 32, 8, device=kind()))
        return torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0]

    if own_device().type == "sim":
        fake_efficient_attention()
    assert verdict(attention) == 0


def check_a_trace_and_a_guard_do_not_start_the_driver():
    with samestep.trace(os.environ["FOLDER"], "op"), samestep.deterministic():
        list(samestep.prepare(DataLoader(range(2)), device="cpu", seed_steps=True))
    if kind() == "sim":
        assert not torch.ops.simulated.driver_started()
    else:
        # The driver reads this as it starts.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert torch._C._cuda_getDeviceCount() == 0


def findings_after(work):
    with samestep.deterministic() as guard, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    assert sum("NVLS" in str(warning.message) for warning in caught) <= len(guard.findings)
    return [finding.op for finding in guard.findings]


def check_only_a_sum_by_nccl_in_an_early_group_is_a_finding():
    device = torch.device(kind(), int(os.environ["LOCAL_RANK"]))
    torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.Backend.default_device_backend_map[kind()], device_id=device)
    model, loader = nn.Linear(1, 1).to(device), samestep.prepare(DataLoader(range(6)))

    def harmless():
        samestep.GradientReducer(model).backward(
            next(iter(loader.steps(6))), lambda _: model.bias[0]
        )
        dist.all_reduce(torch.ones(1, device=device).long())
        dist.all_reduce(torch.ones(1, device=device), dist.ReduceOp.MAX)

    assert findings_after(harmless) == []
    assert findings_after(lambda: dist.all_reduce(torch.ones(1, device=device))) == ["NCCL"]


def check_a_group_that_prepare_has_started_is_never_early():
    device = own_device()
    assert findings_after(lambda: dist.all_reduce(torch.ones(1, device=device))) == []


def chosen(visible, **variables):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    os.environ.update(SIMULATED_DEVICES=str(visible), **{k: str(v) for k, v in variables.items()})
    return samestep.prepare(DataLoader(range(4)), num_processes=1).device.index


def check_the_choice_of_a_device():
    assert chosen(4, RANK=6, WORLD_SIZE=8, LOCAL_RANK=2, LOCAL_WORLD_SIZE=4) == 2
    with refused("each local rank needs a GPU of its own"):
        chosen(1, RANK=1, WORLD_SIZE=2, LOCAL_RANK=1, LOCAL_WORLD_SIZE=2)
    # A pod of Kubeflow, and torchrun's --virtual-local-rank.
    assert chosen(1, RANK=5, WORLD_SIZE=8) == 0
    assert chosen(1, RANK=5, WORLD_SIZE=8, LOCAL_RANK=0, LOCAL_WORLD_SIZE=8) == 0


def check_ranks_that_tasks_of_slurm_have_spawned():
    own, ranks = rank(), world()
    address = "tcp://{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ)
    torch.sim.set_device(own)
    dist.init_process_group("gloo", address, rank=own, world_size=ranks)
    for tasks in 1, 2:
        slurm = {"SLURM_NTASKS": tasks, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_STEP_ID": 0}
        assert chosen(4, **slurm) == own


ALONE = [
    check_stand_ins_replace_the_devices_kernels,
    check_training_raises_at_a_nondeterministic_kernel,
    check_a_trace_tells_a_generator_that_has_no_seed,
    check_the_unused_seeds_of_attention_are_no_difference,
    check_a_trace_and_a_guard_do_not_start_the_driver,
]
GROUPS = [
    check_only_a_sum_by_nccl_in_an_early_group_is_a_finding,
    check_a_group_that_prepare_has_started_is_never_early,
]


@on_devices({1: ALONE, 3: GROUPS})
def test_on_a_device(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)


@on_devices(
    {1: [check_the_choice_of_a_device], 3: [check_ranks_that_tasks_of_slurm_have_spawned]}, ["sim"]
)
def test_launchers(ranks, check):
    on_ranks(ranks, check)


@pytest.mark.gpu
def test_checkpoints_and_traces_record_tf32_and_the_libraries(tmp_path, monkeypatch):
    model = nn.Linear(1, 1).cuda()
    assert {"tf32_matmul", "cudnn", "cublas", "nccl"} <= json.loads(ops._settings()).keys()
    samestep.save_checkpoint(tmp_path / "checkpoint", model=model)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    with pytest.warns(samestep.ReproducibilityWarning, match="tf32_matmul is off"):
        samestep.load_checkpoint(tmp_path / "checkpoint", model=model)


@pytest.mark.gpu
def test_a_model_under_cuda_graphs_gets_the_gradients_of_a_plain_one():
    def gradients(graphed):
        torch.manual_seed(0)
        model, sample = nn.Linear(4096, 4096).cuda(), torch.ones(2, 4096, device="cuda")
        # The graph keeps its sample argument, and copies each later input into it.
        call = torch.cuda.make_graphed_callables(model, (sample.clone(),)) if graphed else model
        step = next(iter(samestep.prepare(DataLoader(range(4))).steps(4)))
        samestep.GradientReducer(model).backward(step, lambda batch: call(sample * batch).sum())
        return model.weight.grad

    assert gradients(True).equal(gradients(False))
