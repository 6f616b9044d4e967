"""Calls `on_train_epoch_start` again for a run that resumes inside an epoch.

Lightning does not. But that hook often sets what no checkpoint holds: a temperature, an empty list
for the epoch's outputs, or the scheduler of StochasticWeightAveraging.
"""

import copy
from typing import Any

from samestep._base.patch import replaced

HOOK = "on_train_epoch_start"


def start_epoch_again(trainer: Any, call: Any) -> None:
    """Calls the hook, and undoes what it does to all that a checkpoint holds.

    The saved run has had the hook, so those changes would be made twice. `call` is Lightning's
    module `trainer.call`. No gradients exist yet, so the copy of the weights takes their room.
    """
    connector = trainer._checkpoint_connector
    checkpoint = connector.dump_checkpoint(weights_only=False)
    for key in checkpoint.keys() - {"optimizer_states", "loops", "hyper_parameters"}:
        checkpoint[key] = copy.deepcopy(checkpoint[key])
    call._call_callback_hooks(trainer, HOOK)
    call._call_lightning_module_hook(trainer, HOOK)
    with replaced(connector, _loaded_checkpoint=checkpoint):
        connector.restore_datamodule()
        connector.restore_model()
        connector.restore_callbacks()
        connector.restore_optimizers_and_schedulers()
