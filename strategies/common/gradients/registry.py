"""Which prepared model each parameter belongs to, and which parameters have slipped past `prepare`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchdist.collectives.numbering import numbers_in
from torchdist.embedding.shards import shard_of
from torchdist.memory import graphs
from torchdist.patches import Change, Patches
from torchdist.strategies.common.gradients.model import ModelGradients
from torchdist.strategies.common.gradients.sending import BucketQueue


class Registry:
    """The gradients of every prepared model, but for its tables and sharded weights."""

    def __init__(self, on_gradient: Callable[..., Any], buckets: BucketQueue, patches: Patches) -> None:
        self.models: dict[int, ModelGradients] = {}  # by a number that is the same on every rank
        self.owners: dict[int, tuple[ModelGradients, int]] = {}  # by the parameter's id, with its index
        self.loose: set[int] = set()  # ids of parameters that a loss used and no prepared model holds
        self._on_gradient, self._buckets, self._numbers = on_gradient, buckets, itertools.count()
        self.is_sharded: Callable[[Tensor], bool] = lambda _: False
        self._suspicious = True  # some module, anywhere, has been given a parameter or a child
        patches.hook(
            Change.NEW_PARAMETERS,
            None,
            nn.modules.module.register_module_parameter_registration_hook(self._suspect),
            nn.modules.module.register_module_module_registration_hook(self._suspect),
        )
        patches.note(Change.GRADIENT_HOOKS, lambda _: self._drop(*self.models))

    def all(self) -> list[ModelGradients]:
        """A copy, since the garbage collector may drop a model at any moment."""
        return list(self.models.values())

    def _is_known(self, parameter: Tensor) -> bool:
        return id(parameter) in self.owners or shard_of(parameter) is not None or self.is_sharded(parameter)

    def add(self, model: nn.Module) -> None:
        for gradients in self.all():
            gradients.follow_resizing()
        if new := [parameter for parameter in model.parameters() if not self._is_known(parameter)]:
            number = next(self._numbers)
            gradients = self.models[number] = ModelGradients(model, new, self._on_gradient, self._buckets)
            self.owners.update({id(parameter): (gradients, index) for index, parameter in enumerate(new)})
            gradients.when_dropped(functools.partial(self._drop, number))

    def regroup(self, term: int) -> None:
        """A joiner has not prepared the models that the loop did, so numbers start from one that all know."""
        self._numbers = numbers_in(term)

    def _drop(self, *numbers: int) -> None:
        for number in numbers:
            if (gradients := self.models.pop(number, None)) is not None:
                for parameter in gradients.parameters:
                    del self.owners[id(parameter)]
                gradients.unhook()

    def _suspect(self, *_: object) -> None:
        self._suspicious = True

    def before_pass(self, loss: Tensor) -> None:
        for gradients in self.all():
            gradients.arrivals.clear()
            gradients.keep_hooked()
        if self._suspicious:
            leaves = graphs.leaves(graphs.walk([loss.grad_fn]))
            self.loose |= {
                id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter) and not self._is_known(leaf)
            }

    def after_pass(self) -> None:
        """Raise if a model has gained a parameter, whose gradient would slip past the hooks."""
        for gradients in self.all() if self._suspicious else ():
            for name, parameter in () if (model := gradients.model()) is None else model.named_parameters():
                if parameter.requires_grad and not self._is_known(parameter):
                    raise RuntimeError(
                        f"The parameter {name} was added or replaced after prepare, so replicas would "
                        "train it apart. Call strategy.prepare again after changing the model."
                    )
        self._suspicious = False
