"""The module names under which release 0.1.0 pickled samplers, Packed and steps.

A pickle names the module of each class in it. Importing this one, as loading such a pickle does,
makes those names lead to the modules that define the classes.
"""

import sys

from samestep import _packing
from samestep._loader import step
from samestep._samplers import layout, samplers, shard

for _module in (_packing, step, layout, samplers, shard):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2].lstrip('_')}"] = _module
