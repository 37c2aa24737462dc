"""`train()`, `eval()` and `requires_grad`, which no `state_dict` has, though a restart would reset them."""

from torch import nn

from torchdist.callsite import warn


class Modes:
    """As they were when `checkpointer.run` began."""

    def __init__(self, models: list[nn.Module]) -> None:
        self._training = {module: module.training for model in models for module in model.modules()}
        self._trained = {
            each: (name, each.requires_grad) for model in models for name, each in model.named_parameters()
        }

    def put_back(self) -> None:
        for module, is_training in self._training.items():
            module.training = is_training
        changed = [
            (each, *before) for each, before in self._trained.items() if each.requires_grad != before[1]
        ]
        for parameter, _, is_trained in changed:
            parameter.requires_grad_(is_trained)
        if changed:
            warn(
                f"requires_grad of {changed[0][1]} is back as it was before checkpointer.run(), as after a "
                "restart. The function must set it again: test `epoch >= 3`, not `epoch == 3`."
            )
