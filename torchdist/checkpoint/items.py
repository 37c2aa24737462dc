"""The kinds of thing that a checkpoint holds. All are checked before any is changed."""

import copy
import functools
from collections.abc import MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.utils.data import DataLoader

from torchdist import context, randomness, values
from torchdist.checkpoint import frozen, parameter_names
from torchdist.checkpoint.manifest import Checkpoint
from torchdist.checkpoint.training import Training
from torchdist.data import DistributedLoader
from torchdist.data.loader import feed_of
from torchdist.errors import CheckpointMismatchError
from torchdist.parameters import parameters_of, uncompiled
from torchdist.raw import local
from torchdist.regions import Stored
from torchdist.sharding import Placed, global_shape, sharding_of, state_dicts_hold
from torchdist.updater import has_usual_form
from torchdist.variables import Variable, store_of

_RUN = ".run"
_LEAST_FROZEN_BUFFER = 1 << 16  # bytes. Smaller ones are mostly running statistics


class Seat(NamedTuple):
    """This rank's place among those that restore."""

    rank: int
    ranks: int
    replica_size: int

    def rank_in(self, checkpoint: Checkpoint) -> int:
        """A rank of the same replica, if replicas have changed in size."""
        before: int = checkpoint.manifest.get("tensor_parallel", 1)
        return self.rank if before == self.replica_size else self.rank // self.replica_size * before


class Unfit(Exception):
    """Says why an object cannot take its stored state."""


class Item:
    """Anything with `state_dict` and `load_state_dict`."""

    kind: ClassVar[str] = "object"

    def __init__(self, name: str, held: Any) -> None:
        self.name, self.held = name, held

    def state(self, training: Training) -> Any:
        return self.held.state_dict()

    def fetch(self, checkpoint: Checkpoint, seat: Seat) -> Any:
        """Its stored state, still unread. Raises Unfit if that cannot be made to fit."""
        return checkpoint.state(self.name, seat.rank_in(checkpoint))

    def from_peer(self, state: Any) -> Any:
        """What `fetch` would give, from another rank's `state`."""
        return state

    def fault(self, stored: Any) -> str | None:
        """Why it cannot take this state."""
        return None

    def load(self, training: Training, stored: Any) -> None:
        try:
            like = self.held.state_dict()
        except Exception:  # it may have no state until it is given one
            like = None
        self.held.load_state_dict(values.read_all(stored, like))


class DictItem(Item):
    """A dict of plain values, restored in place."""

    kind = "dict"

    def state(self, training: Training) -> Any:
        return dict(self.held)

    def load(self, training: Training, stored: Any) -> None:
        loaded = values.read_all(stored, self.held)
        self.held.clear()
        for key, value in loaded.items():
            self.held[key] = value


class ModelItem(Item):
    """A module. Each parameter is saved and loaded by its `Sharding`."""

    kind = "module"

    def __init__(self, name: str, held: Any) -> None:
        super().__init__(name, uncompiled(held))  # torch.compile's wrapper renames the keys

    def state(self, training: Training) -> Any:
        with state_dicts_hold("own"):
            state = dict(self.held.state_dict(keep_vars=True))
        # Cached, so that tied weights stay tied.
        place = functools.cache(lambda weight: Placed(local(weight).detach(), sharding_of(weight)))
        return {
            name: place(value) if isinstance(value, nn.Parameter) and value.layout == torch.strided else value
            for name, value in state.items()
        }

    def frozen(self, trained: set[Tensor] | None) -> set[str]:
        """The paths of the tensors that should not change. `trained` has the optimizers' parameters."""
        with state_dicts_hold("own"):
            state = self.held.state_dict(keep_vars=True)
        sizes = {
            f"{self.name}/{name}": global_shape(value).numel() * value.element_size()
            for name, value in state.items()
            if isinstance(value, Tensor)
            and value.layout == torch.strided
            and not nn.parameter.is_lazy(value)
            and not (value.requires_grad and (trained is None or value in trained))
            and (isinstance(value, nn.Parameter) or value.nbytes >= _LEAST_FROZEN_BUFFER)
        }
        return set(sizes) if sum(sizes.values()) >= frozen.LEAST_BYTES else set()

    def _resizes(self, name: str, tensor: Tensor) -> bool:
        """Whether its module loads this buffer in its own way, as a quantisation observer does."""
        try:
            owner = self.held.get_submodule(name.rpartition(".")[0])
        except AttributeError:
            return False
        is_custom = not type(owner)._load_from_state_dict.__module__.startswith("torch.nn.")
        hooks = [
            each for each in owner._load_state_dict_pre_hooks.values() if "torchdist" not in repr(each.hook)
        ]
        return not isinstance(tensor, nn.Parameter) and (is_custom or bool(hooks))

    def fault(self, stored: Any) -> str | None:
        with state_dicts_hold("own"):
            live = self.held.state_dict(keep_vars=True)
        for keys, what in ((live.keys() - stored.keys(), "lacks"), (stored.keys() - live.keys(), "also has")):
            if keys:
                return f"the checkpoint {what} {', '.join(sorted(keys)[:5])}{' and more' * (len(keys) > 5)}"
        for name, value in live.items():
            if isinstance(value, Placed) and (there := stored[name].shape[1:]) != value.tensor.shape[1:]:
                here = value.tensor.shape[1:]
                return f"{name} has rows of shape {list(there)} in the checkpoint but {list(here)} here"
            if (
                isinstance(value, Tensor)
                and isinstance(stored[name], Stored)
                and not nn.parameter.is_lazy(value)
                and not self._resizes(name, value)
            ):
                there, here = stored[name].shape, global_shape(value)
                if there != here:
                    return f"{name} has shape {list(there)} in the checkpoint but {list(here)} here"
        return None

    def load(self, training: Training, stored: Any) -> None:
        with state_dicts_hold("own"):
            live = self.held.state_dict(keep_vars=True)
            state = copy.copy(live)  # with the modules' version numbers
            for name, value in stored.items():
                own = live[name]
                is_weight = isinstance(own, nn.Parameter) and isinstance(value, Stored)
                if isinstance(own, Placed):  # its module reads the rows that it needs
                    state[name] = value
                else:
                    state[name] = sharding_of(own).load(own, value) if is_weight else values.read_all(value)
            try:
                self.held.load_state_dict(state)
            except RuntimeError as error:
                if "size mismatch" not in str(error):
                    raise
                raise CheckpointMismatchError(
                    f"{self.name} has taken only a part of the checkpoint. {error}"
                ) from None


class OptimizerItem(Item):
    """An optimizer, whose `Updater` has its state."""

    kind = "optimizer"

    def __init__(self, name: str, held: Any) -> None:
        super().__init__(name, held)
        self.modules: list[ModelItem] = []  # of the same checkpointer, which name its parameters

    def _outline(self) -> dict[str, Any]:
        return {
            "class": type(self.held).__name__,
            "group sizes": [len(group["params"]) for group in self.held.param_groups],
            "shapes": [list(global_shape(parameter)) for parameter in parameters_of(self.held)],
        }

    def _names(self) -> list[parameter_names.Name]:
        prepared = training.models() if (training := context.find(Training)) else []
        known = parameter_names.names_in(
            [*((each.name, each.held) for each in self.modules), *((None, each) for each in prepared)]
        )
        return [known.get(parameter) for parameter in parameters_of(self.held)]

    def state(self, training: Training) -> Any:
        state_dict = training.updater(self.held).state(self.held)
        return {"outline": self._outline(), "names": self._names(), "state_dict": state_dict}

    def _check_order(self, checkpoint: Checkpoint, names: list[parameter_names.Name]) -> None:
        """Format 1 has no names here, but its modules' keys show whether the layers have been reordered."""
        for module in self.modules:
            trained = {name[1] for name in names if name and name[0] == module.name}
            if checkpoint.kind(module.name) == module.kind:
                here = [key for key, _ in module.held.named_parameters() if key in trained]
                there = list(filter(set(here).__contains__, checkpoint.state(module.name)))
                if here != there and sorted(here) == sorted(there):
                    raise Unfit(
                        f"it was saved by position, and {module.name}'s layers are now declared in another "
                        "order"
                    )

    def fetch(self, checkpoint: Checkpoint, seat: Seat) -> Any:
        stored, names = checkpoint.state(self.name, seat.rank_in(checkpoint)), self._names()
        if "names" not in stored:
            self._check_order(checkpoint, names)
        if len(stored.get("names", ())) != len(names):
            return stored
        try:
            positions = parameter_names.stored_positions(names, stored["names"])
            if positions != sorted(positions):
                if isinstance(self.held, LBFGS) or not has_usual_form(stored["state_dict"]):
                    raise ValueError(
                        "its parameters are in another order, and its state is not kept by parameter"
                    )
                stored["state_dict"] = parameter_names.reordered(stored["state_dict"], positions)
                stored["outline"]["shapes"] = [stored["outline"]["shapes"][old] for old in positions]
        except ValueError as error:
            raise Unfit(str(error)) from None
        return stored

    def fault(self, stored: Any) -> str | None:
        for key, here in self._outline().items():
            if (there := stored["outline"][key]) != here:
                return f"it has the {key} {there!s:.200} in the checkpoint but {here!s:.200} here"
        return None

    def load(self, training: Training, stored: Any) -> None:
        if not any(local(each).is_meta for each in parameters_of(self.held)):  # as a joiner's shards are
            training.updater(self.held).load(self.held, stored["state_dict"])


class VariableItem(Item):
    """A `td.Variable`."""

    kind = "variable"

    def state(self, training: Training) -> Any:
        return {"value": store_of(self.held).read()}

    def fetch(self, checkpoint: Checkpoint, seat: Seat) -> Any:
        """An "on_read" variable reads the same on another number of replicas."""
        before = range(0, checkpoint.manifest["world_size"], checkpoint.manifest.get("tensor_parallel", 1))
        is_alike = len(before) == seat.ranks // seat.replica_size
        if self.held.synchronization == "on_write" or is_alike:
            return checkpoint.state(self.name, seat.rank_in(checkpoint) if is_alike else 0)["value"].read()
        parts = torch.stack([checkpoint.state(self.name, each)["value"].read() for each in before])
        if self.held.aggregation == "sum":
            return parts.sum(0) * (seat.rank < seat.replica_size)
        return parts.mean(0) if self.held.aggregation == "mean" else parts[0]

    def from_peer(self, state: Any) -> Any:
        return state["value"].read()

    def fault(self, stored: Any) -> str | None:
        if stored.shape == self.held.shape:
            return None
        return f"it has shape {list(stored.shape)} in the checkpoint but {list(self.held.shape)} here"

    def load(self, training: Training, stored: Any) -> None:
        store_of(self.held).restore(stored.to(self.held.dtype))


class LoaderItem(Item):
    """A distributed loader's place in its data."""

    kind = "loader"

    def __init__(self, name: str, held: Any) -> None:
        super().__init__(name, feed_of(held))
        self.held.track()

    def state(self, training: Training) -> Any:
        return self.held.bookmark()

    def fetch(self, checkpoint: Checkpoint, seat: Seat) -> Any:
        """One survivor's save has the chief's bookmark alone, so this rank's generators are put into it."""
        mark = super().fetch(checkpoint, seat)
        if (own := RunItem.rescued_draws(checkpoint.state(_RUN), seat.rank)) is not None:
            mark["now"] = {**own, "host": [*own["host"], *mark["now"]["host"][len(own["host"]) :]]}
            if mark["at_first"] is None:
                mark["at_start"] = mark["now"]
        return mark

    def load(self, training: Training, stored: Any) -> None:
        self.held.go_to(values.read_all(stored))


class RunItem(Item):
    """What every checkpoint holds: the generators, and the strategy's own step count and loss scale."""

    kind = "run"
    others: Sequence[Any] = ()  # the generators of ranks 1 and up, while one survivor saves for all

    def state(self, training: Training) -> Any:
        state = {"random": randomness.capture(device=training.device), "strategy": training.state()}
        return {**state, "others": list(self.others)} if self.others else state

    def load(self, training: Training, stored: Any) -> None:
        training.load(values.read_all(stored["strategy"]))
        own = self.rescued_draws(stored, training.first_rank + training.comm.rank)
        randomness.restore(own or stored["random"], device=training.device)

    @staticmethod
    def rescued_draws(stored: Any, rank: int) -> Any:
        return dict(enumerate(stored.get("others", ()), 1)).get(rank)


_BY_CLASS: dict[type, type[Item]] = {
    nn.Module: ModelItem, Optimizer: OptimizerItem, Variable: VariableItem, DistributedLoader: LoaderItem
}  # fmt: skip


def _item_for(name: str, held: Any) -> Item:
    if "/" in name or name.startswith("."):
        raise ValueError(f"{name!r} cannot name something in a checkpoint. Use a Python identifier.")
    for kind, item in _BY_CLASS.items():
        if isinstance(held, kind):
            return item(name, held)
    if all(callable(getattr(held, method, None)) for method in ("state_dict", "load_state_dict")):
        return Item(name, held)
    if isinstance(held, MutableMapping):
        values.Encoder().encode(copy.copy(held), name)  # refuse it now, not hours in
        return DictItem(name, held)
    advice = (
        "Pass the loader that strategy.distribute returned."
        if isinstance(held, DataLoader)
        else "Pass something with state_dict and load_state_dict, a td.Variable, or a dict that holds it. "
        "The only options are every and keep."
    )
    raise TypeError(f"Checkpointer cannot restore {name}, a {type(held).__name__}, in place. {advice}")


def items_for(objects: dict[str, Any]) -> list[Item]:
    found = [_item_for(name, held) for name, held in objects.items()]
    modules = sorted((item for item in found if isinstance(item, ModelItem)), key=lambda item: item.name)
    for item in found:
        if isinstance(item, OptimizerItem):
            item.modules = modules
    return [*found, RunItem(_RUN, None)]


def frozen_paths(found: list[Item]) -> set[str]:
    optimizers = [item.held for item in found if isinstance(item, OptimizerItem)]
    trained = {each for optimizer in optimizers for each in parameters_of(optimizer)} if optimizers else None
    return {path for item in found if isinstance(item, ModelItem) for path in item.frozen(trained)}
