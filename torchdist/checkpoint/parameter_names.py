"""Matches an optimizer's stored state to its parameters by name, since their order may have changed."""

import collections
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

# The keyword of the parameter's module, if it has one, and its name in that. Other modules' pairs follow.
Name = list[Any] | None


def names_in(modules: Iterable[tuple[str | None, nn.Module]]) -> dict[Tensor, list[Any]]:
    """Each parameter's `Name`. Of a tied one's names, the least counts."""
    found: dict[Tensor, list[Any]] = {}
    for keyword, module in modules:
        named = module.named_parameters(remove_duplicate=False)
        for name, parameter in sorted(
            ((name.replace("_orig_mod.", ""), each) for name, each in named), key=lambda pair: pair[0]
        ):
            pairs = found.setdefault(parameter, [keyword, name])
            if keyword is not None and keyword not in pairs[::2]:
                pairs += [keyword, name]
    return found


def _in_common_terms(names: list[Name], others: list[Name]) -> list[Name]:
    """Each as one pair, of a module that both sides have if there is one."""
    theirs = {keyword for name in others if name for keyword in name[::2] if keyword}

    def choose(name: list[Any]) -> list[Any]:
        pairs = [name[at : at + 2] for at in range(0, len(name), 2)]
        return min((pair for pair in pairs if pair[0] in theirs), default=pairs[0])

    return [name and choose(name) for name in names]


def _keys(names: list[Name], qualified: bool) -> list[str | None]:
    return [(f"{name[0]}.{name[1]}" if qualified else name[1]) if name else None for name in names]


def stored_positions(here: list[Name], there: list[Name]) -> list[int]:
    """Where each of this optimizer's parameters was. Raises ValueError if one was not there."""
    here, there = _in_common_terms(here, there), _in_common_terms(there, here)
    same_order = list(range(len(here)))
    plain = [name[1] for name in here if name]
    qualified = len(set(plain)) < len(plain) and all(name[0] for name in (*here, *there) if name)
    ours, theirs = _keys(here, qualified), _keys(there, qualified)
    if all(None in pair or pair[0] == pair[1] for pair in zip(ours, theirs, strict=True)):
        return same_order
    if not any(name[0] for name in here if name) and set(ours).isdisjoint(filter(None, theirs)):
        return same_order  # no module is being restored, and the prepared one may be wrapped in another way
    places: dict[str | None, collections.deque[int]] = collections.defaultdict(collections.deque)
    for position, key in enumerate(theirs):
        places[key].append(position)
    positions = []
    for key in ours:
        if not places[key]:
            raise ValueError(
                f"it trains {key or 'a parameter of no module'} here, but did not in the checkpoint"
            )
        positions.append(places[key].popleft())
    return positions


def reordered(state_dict: dict[str, Any], positions: list[int]) -> dict[str, Any]:
    """An optimizer's state of the usual form, with each parameter's moved to its place here."""
    new_place, groups, start = {old: new for new, old in enumerate(positions)}, [], 0
    for group in state_dict["param_groups"]:
        own = [old - start for old in positions[start : start + len(group["params"])]]
        if not all(0 <= old < len(own) for old in own):
            raise ValueError("its parameters are in other groups than in the checkpoint")
        names = {"param_names": [group["param_names"][old] for old in own]} if "param_names" in group else {}
        groups.append(group | names)
        start += len(own)
    state = {new_place.get(key, key): entries for key, entries in state_dict["state"].items()}
    return state_dict | {"state": state, "param_groups": groups}
