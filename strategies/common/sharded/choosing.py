"""Which modules are units, each gathered at once, and which unit each parameter belongs to."""

import collections
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from torchdist.embedding.shards import shard_of


def shard_group_size(shard_weights: Any, replicas: int | None) -> int:
    """1 if nothing is to be sharded. `replicas` is None where any number will do."""
    if isinstance(shard_weights, bool) or shard_weights is None:
        return (replicas or 1) if shard_weights else 1
    if not isinstance(shard_weights, numbers.Integral) or int(shard_weights) < 1:
        raise ValueError(
            f"shard_weights is True, False, or the number of replicas to a copy; not {shard_weights!r:.40}."
        )
    if replicas is not None and replicas % int(shard_weights):
        sizes = [str(size) for size in range(1, replicas + 1) if replicas % size == 0]
        raise ValueError(
            f"shard_weights={shard_weights} does not divide the {replicas} replicas. Use True, or one of: "
            f"{', '.join(sizes)}."
        )
    return 1 if replicas is None else int(shard_weights)


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _callables(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict) and not is_callable(module):
        for child in module.children():
            yield from _callables(child)
    elif is_callable(module):
        yield module


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(
        module, ParametrizationList
    )
    for child in module.children():
        yield from _callables(child) if is_list else _blocks(child)


def asked_for(model: nn.Module, shard_units: Any) -> list[nn.Module] | None:
    """The modules that the user has named, or None for the default ones."""
    if shard_units is None:
        return None
    is_one = isinstance(shard_units, type) or (
        isinstance(shard_units, nn.Module) and is_callable(shard_units)
    )
    if not is_one and (isinstance(shard_units, str) or not isinstance(shard_units, Iterable)):
        raise TypeError(f"shard_units lists modules or their classes; not {shard_units!r:.60}.")
    found: list[nn.Module] = []
    for each in [shard_units] if is_one else shard_units:
        if not (isinstance(each, nn.Module) or (isinstance(each, type) and issubclass(each, nn.Module))):
            raise TypeError(f"shard_units lists modules or their classes; not {each!r:.60}.")
        matches = [
            m for m in model.modules() if (isinstance(m, each) if isinstance(each, type) else m is each)
        ]
        if not matches:
            what = f"the class {each.__name__}" if isinstance(each, type) else f"a {type(each).__name__}"
            raise ValueError(f"shard_units has {what}, which is not in the model. List only its own modules.")
        found += [module for match in matches for module in _callables(match)]
    return found


def _holders(model: nn.Module, units: set[nn.Module]) -> dict[Tensor, dict[nn.Module, str]]:
    """For each parameter: the nearest unit above each place that has it, and its name there."""
    found: dict[Tensor, dict[nn.Module, str]] = collections.defaultdict(dict)

    def visit(module: nn.Module, prefix: str, unit: nn.Module) -> None:
        unit = module if module in units else unit
        for name, parameter in module.named_parameters(recurse=False):
            found[parameter].setdefault(unit, prefix + name)
        for name, child in module.named_children():
            visit(child, f"{prefix}{name}.", unit)

    visit(model, "", model)
    return found


def _shardable(model: nn.Module) -> set[Tensor]:
    """FSDP2 takes neither scalars nor sparse gradients. Those stay whole on every replica, as tables stay."""
    sparse = {
        each for m in model.modules() if getattr(m, "sparse", None) is True for each in m.parameters(False)
    }
    return {
        each
        for each in model.parameters()
        if each.dim() and each.numel() and not (each in sparse or each.is_complex() or shard_of(each))
    }


def _of_one_dtype(parameters: list[Tensor]) -> list[Tensor]:
    """A unit's gradients travel in one buffer. Trained parameters of a rarer dtype stay whole."""
    sizes = collections.Counter[Any]()
    for each in parameters:
        sizes[each.dtype] += each.numel() * each.requires_grad
    return [each for each in parameters if not each.requires_grad or each.dtype == sizes.most_common(1)[0][0]]


def plan(model: nn.Module, asked: list[nn.Module] | None) -> dict[nn.Module, list[Tensor]]:
    """Each unit's parameters. Inner units come first, and the model itself last."""
    units, shardable = set(_blocks(model) if asked is None else asked), _shardable(model)
    units.discard(model)
    # A weight that several units share goes to the outermost, which is gathered throughout.
    while tied := [
        each
        for key, each in _holders(model, units).items()
        if key in shardable and len(each) > 1 and model not in each
    ]:
        if asked is not None:
            raise ValueError(
                f"{' and '.join(tied[0].values())} are one parameter, but in different units. In "
                "shard_units, name a module that holds both, or leave one of the two out."
            )
        units.discard(next(iter(tied[0])))
    owned = collections.defaultdict(list)
    for parameter, holders in _holders(model, units).items():
        if parameter in shardable:
            owned[model if model in holders else next(iter(holders))].append(parameter)
    depths = {module: name.count(".") + bool(name) for name, module in model.named_modules()}
    ordered = sorted(
        (each for each in depths if each in owned or each is model), key=lambda each: -depths[each]
    )
    return {unit: _of_one_dtype(owned[unit]) for unit in ordered}
