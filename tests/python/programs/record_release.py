"""record_release.py FOLDER: stores what test_compatibility.py holds later releases to.

Run it once, on the build of a release, with tests/python and scripts on PYTHONPATH.
"""

import hashlib
import inspect
import json
import pickle
import re
import sys
from itertools import islice
from pathlib import Path

import torch
from torch.utils import data

import samestep
import surface
from support import FROZEN, shuffled
from surface import behaviour, lanes_loader, rows_of

#: Users get these from a loader, so their constructors are not public.
NOT_CONSTRUCTED = ("PreparedLoader", "Step", "Steps")
PROTOCOLS = (
    "__call__",
    "__enter__",
    "__exit__",
    "__getitem__",
    "__getitems__",
    "__iter__",
    "__len__",
)
DECLARATION = (
    r"^(?:class|struct|enum class) (?:SAMESTEP_API )?(\w+).*\{"
    r"|^(?:using|inline constexpr \w+) (\w+) ="
    r"|^[A-Za-z][^(\n]* (\w+)\("
)


def bases(kind):
    for base in kind.__mro__:
        if base.__module__.startswith("torch.utils.data"):
            yield f"torch.utils.data.{base.__name__}"
        elif base is not object and not base.__module__.startswith(("samestep", "typing")):
            yield f"{base.__module__}.{base.__name__}"


def describe(instance):
    kind, names = type(instance), surface.members(instance)
    methods = [name for name in names if inspect.ismethod(getattr(instance, name))]
    return {
        "constructor": None if kind.__name__ in NOT_CONSTRUCTED else surface.parameters(kind),
        "bases": list(bases(kind)),
        "fields": surface.fields(kind),
        "methods": {name: surface.parameters(getattr(instance, name)) for name in methods},
        "attributes": [name for name in names if name not in methods],
        "protocols": [name for name in PROTOCOLS if hasattr(instance, name)],
    }


def declared_in(header):
    code = re.sub(
        r"namespace \S*detail \{.*?\n\}  // namespace", "", header.read_text(), flags=re.S
    )
    return sorted({"".join(groups) for groups in re.findall(DECLARATION, code, re.M)})


def public_surface():
    public = {name: getattr(samestep, name) for name in samestep.__all__}
    return {
        "version": samestep.__version__,
        "names": samestep.__all__,
        "functions": {n: surface.parameters(f) for n, f in public.items() if inspect.isfunction(f)},
        "classes": {name: describe(item) for name, item in sorted(surface.instances().items())},
        "ops": {name: surface.schema(name) for name in ("digest", "indices")},
        "commands": {name: surface.flags(*name.split()) for name in ("", "check", "diff", "env")},
        "headers": {
            str(header.relative_to(surface.HEADERS)): declared_in(header)
            for header in sorted(surface.HEADERS.rglob("*.h"))
        },
    }


def to_pickle():
    torch.manual_seed(11)
    samplers = {
        "random": samestep.SeedableRandomSampler(range(10), data_seed=7),
        "stateless": samestep.SeedableRandomSampler(range(10), True, 8, order="stateless"),
        "weighted": samestep.WeightedSampler([1, 2, 3, 4, 5, 6], 4, False, data_seed=7),
        "mixture": samestep.MixtureSampler([7, 3], [1, 1], 8, data_seed=7),
        "token-budget": samestep.TokenBudgetBatchSampler(range(1, 11), 16, data_seed=7),
        "shard": samestep.BatchSamplerShard(
            data.BatchSampler(samestep.SeedableRandomSampler(range(10), data_seed=7), 2, False),
            2,
            1,
        ),
    }
    for sampler in samplers.values():
        sampler.set_epoch(3)
    loader = shuffled(12, 2)
    loader.set_epoch(3)
    return {
        **samplers,
        "packed": samestep.Packed([[7, 8, 9], [5], [1, 2, 3, 4, 6]], 4),
        "segment": samestep.Segment(2, 4, 1),
        "finding": samestep.Finding("aten::put_", "a reason", 2, "some advice"),
        "step": list(loader.steps(4))[1],
    }


def store(name, value):
    # One line for each list keeps the files short enough to read.
    text = re.sub(
        r"\[[^\[\]{}]*\]",
        lambda found: line if len(line := json.dumps(json.loads(found[0]))) < 80 else found[0],
        json.dumps(value, indent=1),
    )
    (folder / name).write_text(text + "\n")


folder = Path(sys.argv[1]).resolve()
folder.mkdir()
store("surface.json", public_surface())

expected = {}
for name, item in to_pickle().items():
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(item, protocol=4))
    expected[name] = behaviour(item)
store("pickles.json", expected)

loader = lanes_loader()
loader.set_epoch(1)
steps = iter(loader.steps(6))
before = rows_of(islice(steps, 2))
samestep.save_checkpoint(folder / "lanes.samestep", loader=loader)
store("lanes.json", {"before": before, "after": rows_of(steps)})

files = sorted(file for top in (FROZEN, folder) for file in top.rglob("*") if file.is_file())
store(
    "sha256.json",
    {str(f.relative_to(FROZEN.parent)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files},
)
