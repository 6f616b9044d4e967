"""What users can see of samestep, as plain values that can be stored and compared."""

import contextlib
import dataclasses
import inspect
import io
import json
import random
import re

import torch
from torch.utils.data import BatchSampler, DataLoader

import samestep
from samestep._cli.main import main
from support import ROOT, Rows, flat

HEADERS = ROOT / "include"


def instances():
    """One object of each public class, since most attributes exist only on objects."""
    loader = samestep.prepare(DataLoader(range(4)), device="cpu")
    made = [
        loader,
        loader.steps(2),
        next(iter(loader.steps(2))),
        samestep.BatchSamplerShard(BatchSampler(range(4), 2, False)),
        samestep.Finding("op", "reason", 1, "advice"),
        samestep.GradientReducer(torch.nn.Linear(1, 1)),
        samestep.GradientReducer(torch.nn.Linear(1, 1)).accumulate(next(iter(loader.steps(2)))),
        samestep.MixtureSampler([2, 2], [1, 1], 4),
        samestep.Packed([[1]], 2),
        samestep.PackedCollator(),
        samestep.TokenFiles(__file__, "uint8"),
        samestep.ReproducibilityWarning(),
        samestep.SeedableRandomSampler(range(4)),
        samestep.Segment(0, 0, 1),
        samestep.TokenBudgetBatchSampler([1, 2], 2),
        samestep.WeightedSampler([1, 2], 2),
        samestep.deterministic(),
        samestep.trace("never-entered"),
    ]
    return {type(item).__name__: item for item in made}


def members(instance):
    """An object's public methods, properties and attributes."""
    names = set(dir(instance))
    # The members of these bases are not samestep's to document, and change with their versions.
    for base in (DataLoader(()), (), UserWarning()):
        if isinstance(instance, type(base)):
            names -= set(dir(base))
    return sorted(name for name in names if not name.startswith("_"))


def fields(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def parameters(function):
    """Each parameter as "KIND name" or "KIND name=default", without its annotation."""
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def schema(name):
    """A public op's schema, with its parameters in the form of parameters()."""
    found = getattr(torch.ops.samestep, name).default._schema
    # Only the schema's text tells a SymInt, which torch.compile can vary, from an int.
    types = {name: kind for kind, name in re.findall(r"(?:\(|, )(\S+) (\w+)", str(found))}
    return {
        "parameters": [
            ("KEYWORD_ONLY" if a.kwarg_only else "POSITIONAL_OR_KEYWORD")
            + f" {types[a.name]} {a.name}"
            + (f"={a.default_value!r}" if a.has_default_value() else "")
            for a in found.arguments
        ],
        "returns": [str(result.real_type) for result in found.returns],
        "mutates": found.is_mutable,
    }


def flags(*command):
    """The flags in a command's usage, each with whether it takes a value."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            main([*command, "--help"])
        except SystemExit as end:
            assert end.code == 0, f"there is no command {command}"
    usage = re.sub(r"\x1b\[[\d;]*m", "", out.getvalue()).partition("\n\n")[0]
    return {flag: bool(value) for flag, value in re.findall(r"\[(--[\w-]+)( [^\]]+)?\]", usage)}


def code_of(file):
    return re.sub(r"//.*|/\*.*?\*/", "", file.read_text())


def reached_from(header):
    """The header, and all of samestep's that it includes, directly or not."""
    reached = [header]
    for name in reached:
        included = re.findall(r"#include <(samestep/.*)>", code_of(HEADERS / name))
        reached += [other for other in included if other not in reached]
    return reached


def lanes_loader():
    return samestep.prepare(DataLoader(Rows(13, 17, seed=1), 3), seed=7, lanes=2, device="cpu")


def rows_of(steps):
    return [batch.tolist() for step in steps for batch in step]


def behaviour(item):
    """What a pickled object gives its user, as JSON would hold it."""
    if isinstance(item, samestep.Finding):
        values = dataclasses.asdict(item)
        seen = {name: values[name] for name in ("op", "reason", "count", "advice")}
    elif isinstance(item, samestep.Segment):
        seen = item._asdict()
    elif isinstance(item, samestep.Packed):
        columns = ("input_ids", "labels", "position_ids", "segment_ids")
        seen = {name: [item[row][name].tolist() for row in range(len(item))] for name in columns}
        seen.update(segments=[item.segments(row) for row in range(len(item))], tokens=item.tokens)
    elif isinstance(item, samestep.Step):
        model, draws = torch.nn.Linear(1, 1, bias=False), []

        def loss_of(batch):
            draws.append(random.getrandbits(32))  # This shows the key that the batch runs under.
            return model(batch.float()[:, None]).mean()

        samestep.GradientReducer(model).backward(item, loss_of)
        seen = {"epoch": item.epoch, "position": item.position, "batches": rows_of([item])}
        seen.update(draws=draws, gradient=model.weight.grad.item())
    else:
        seen = {"length": len(item), "this epoch": list(item), "next epoch": list(item)}
        batched = isinstance(item, samestep.TokenBudgetBatchSampler)
        if not isinstance(item, samestep.BatchSamplerShard):
            plain = DataLoader(range(10), **{"batch_sampler" if batched else "sampler": item})
            loader = samestep.prepare(plain, device="cpu")
            item.set_epoch(9)
            seen["prepared, in epoch 9"] = flat(loader)
    return json.loads(json.dumps({"class": type(item).__name__, **seen}))
