"""A server's pieces of the parameters, and the optimizers that update them."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor

from torchdist.embedding import initial, shards
from torchdist.embedding.allocation import prefer_huge_pages
from torchdist.embedding.layout import DISTRIBUTED, Layout
from torchdist.embedding.peers import PeerStore
from torchdist.optim.base import RowOptimizer
from torchdist.sharding import mark
from torchdist.strategies.common.sharded_updater import is_elementwise
from torchdist.strategies.parameter_server import optimizers, placement
from torchdist.strategies.parameter_server.optimizers import Group
from torchdist.strategies.parameter_server.server.keyed import KeyedTables

Entries = dict[str, Any]  # one piece's state in an optimizer


class _Updater:
    """Runs one optimizer on a server. Its groups come as options, with the pieces' keys under "params"."""

    def __init__(self, pieces: dict[str, Tensor], description: dict[str, Any], groups: list[Group]) -> None:
        self._pieces, self.dtype = pieces, description["dtype"]
        self.keys: list[list[str]] = [group["params"] for group in groups]
        self.own: dict[int, Group] = {}  # options that `step` itself changes, which no worker may undo
        self.optimizer = optimizers.build(description, list(map(self._with_pieces, groups)))
        self.is_known = is_elementwise(self.optimizer)  # and so leaves alone what has no gradient

    def _with_pieces(self, group: Group) -> Group:
        return {**group, "params": [self._pieces[key] for key in group["params"]]}

    def configure(self, groups: list[Group]) -> None:
        for number, group in enumerate(groups):
            if number == len(self.keys):
                self.optimizer.add_param_group(self._with_pieces(group))
                self.keys.append(group["params"])
            live = self.optimizer.param_groups[number]
            live.update(optimizers.options_of(group), **self.own.get(number, {}))
            if live.get("capturable"):  # it asks for a GPU
                live["capturable"] = False

    def step(self) -> dict[int, Group]:
        """The options that the optimizer has changed."""
        groups = self.optimizer.param_groups
        before = [copy.deepcopy(optimizers.options_of(group)) for group in groups]
        if self.dtype != torch.get_default_dtype():
            torch.set_default_dtype(self.dtype)
        self.optimizer.step()
        changes: dict[int, Group] = {}
        for number, (old, group) in enumerate(zip(before, groups, strict=True)):
            for key, value in optimizers.options_of(group).items():
                if key not in old or optimizers.differs(old[key], value):
                    changes.setdefault(number, {})[key] = value
                    if key != "lr":  # which is the schedulers' too
                        self.own.setdefault(number, {})[key] = value
        return changes

    def snapshot(self) -> dict[str, Any]:
        optimizer = self.optimizer
        return {
            "description": {**optimizers.describe(optimizer), "dtype": self.dtype},
            "groups": [
                {**group, "params": keys}
                for group, keys in zip(optimizer.param_groups, self.keys, strict=True)
            ],
            "state": {key: optimizer.state.get(self._pieces[key], {}) for keys in self.keys for key in keys},
            "own": self.own,
            "shared": optimizers.shared_state(optimizer.state),
        }


class Weights:
    """The pieces that one server holds, by their keys."""

    def __init__(self) -> None:
        self.pieces: dict[str, Tensor] = {}
        self._tables: dict[str, bool] = {}  # whether each one's gradient is to be sparse
        self.keyed = KeyedTables()
        self._updaters: dict[str, _Updater] = {}
        self._trained: set[str] = set()  # the others need not travel
        self._lent: list[tuple[str, weakref.ref[Tensor]]] = []

    # Changes

    def make_pieces(self, pieces: dict[str, Tensor]) -> None:
        for key, piece in pieces.items():
            self.pieces[key] = piece.requires_grad_(piece.is_floating_point() or piece.is_complex())

    def make_table(self, key: str, rows: Tensor | dict[str, Any], sparse: bool) -> None:
        """From its rows, or from how to draw them."""
        if not isinstance(rows, Tensor) and "grows" in rows:
            self.make_pieces({key: self.keyed.make(key, **rows)})
            return
        if not isinstance(rows, Tensor):
            recipe, span = rows, range(*rows["span"])
            rows = prefer_huge_pages(
                torch.empty(len(span), recipe["width"], dtype=recipe["dtype"], device="cpu")
            )
            initial.fill_normal(rows, span, recipe["seed"])
            initial.clear_padding(rows, span, recipe["padding"])
        self.make_pieces({key: rows})
        layout = Layout(len(rows), 1, DISTRIBUTED)
        mark(rows, shards.Shard(PeerStore(rows.device), layout, rows.shape[1], sparse, None))
        self._tables[key] = sparse

    def make_optimizer(
        self,
        key: str,
        description: dict[str, Any],
        groups: list[Group],
        state: dict[str, Entries],
        own: dict[int, Group] | None = None,
        shared: dict[Any, Any] | None = None,
    ) -> None:
        updater = _Updater(self.pieces, description, groups)
        updater.own, self._updaters[key] = own or {}, updater
        updater.optimizer.state.update(shared or {})
        for name, entries in state.items():
            piece = self.pieces[name]
            for entry, value in entries.items():
                # torch's Adagrad fills its state at once, which on a worker's table has no rows.
                if name in self._tables and optimizers.has_rows(entry, value, 0):
                    start = description["defaults"].get("initial_accumulator_value", 0)
                    entries[entry] = value.new_full((len(piece), *value.shape[1:]), start)
            if entries:
                updater.optimizer.state[piece] = entries

    def write(self, pieces: dict[str, Tensor], start: int | None = None) -> None:
        """Whole pieces, or their rows from `start` on."""
        self._take_back()
        for key, value in pieces.items():
            piece = self.pieces[key].detach()
            (piece if start is None else piece[start : start + len(value)]).copy_(value)
            self._trained.add(key)

    def write_state(
        self,
        optimizer: str,
        groups: list[Group],
        key: str,
        start: int,
        entries: Entries,
        blocks: Entries,
    ) -> None:
        """`blocks` are rows from `start` on. The call for row 0 replaces the piece's state."""
        updater, piece = self._updaters[optimizer], self.pieces[key]
        updater.own = {}
        updater.configure(groups)
        state = updater.optimizer.state
        if key in self.keyed.weights and blocks:
            self.keyed.write_state(state[piece], start, blocks)
            return
        if start == 0:
            state[piece] = entries | {
                name: block.new_empty(len(piece), *block.shape[1:]) for name, block in blocks.items()
            }
        for name, block in blocks.items():
            state[piece][name][start : start + len(block)] = block

    def write_shared_state(self, optimizer: str, shared: dict[Any, Any]) -> None:
        state = self._updaters[optimizer].optimizer.state
        for key in optimizers.shared_state(state):
            del state[key]
        state.update(shared)

    def step(
        self,
        optimizer: str,
        groups: list[Group],
        gradients: dict[str, Any],
        attributes: dict[str, Any] | None = None,
        global_step: int = 0,
    ) -> dict[Any, Any]:
        """Returns the options that have changed, by group; and the growing tables' sizes, by key."""
        updater, self.keyed.global_step = self._updaters[optimizer], global_step
        vars(updater.optimizer).update(attributes or {})
        updater.configure(groups)
        if not any(updater.keys):
            return {}
        self._take_back()
        by_rows = isinstance(updater.optimizer, RowOptimizer)
        try:
            for key, gradient in gradients.items():
                if isinstance(gradient, list):
                    gradient = self.keyed.gradient(key, gradient)
                densify = self._tables.get(key) is False and not by_rows
                self.pieces[key].grad = gradient.to_dense() if densify else gradient
            self._trained.update(
                gradients if updater.is_known else (key for keys in updater.keys for key in keys)
            )
            return {
                **updater.step(),
                **{key: self.keyed.sizes(key) for key in gradients.keys() & self.keyed.weights},
            }
        finally:
            for key in gradients.keys() & self.pieces.keys():
                self.pieces[key].grad = None

    # Reading

    def lend(self, groups: list[Group]) -> dict[str, Tensor]:
        """Those pieces that have been trained. While one is held, updates go to a copy of it."""
        keys = (key for group in groups for key in group["params"])
        lent = {
            key: self.pieces[key].detach()
            for key in keys
            if key in self._trained and not shards.shard_of(self.pieces[key])
        }
        self._lent = [pair for pair in self._lent if pair[1]() is not None]
        self._lent += [(key, weakref.ref(tensor)) for key, tensor in lent.items()]
        return lent

    def _take_back(self) -> None:
        for key in {key for key, tensor in self._lent if tensor() is not None}:
            self.pieces[key].data = self.pieces[key].detach().clone()
        self._lent = []

    def read_block(self, key: str, part: int, parts: int) -> Tensor:
        piece = self.pieces[key].detach()
        return piece[placement.block(len(piece), part, parts)]

    def read_state(self, optimizer: str, key: str, block: list[int] | None) -> tuple[Entries, Entries]:
        """The entries that are given whole, and with `block`, that part of the ones that go by rows."""
        piece = self.pieces[key]
        entries = dict(self._updaters[optimizer].optimizer.state.get(piece, {}))
        if block is None:
            return entries, {}
        if key in self.keyed.weights:
            return self.keyed.read_state(key, entries, *block)
        by_rows = [name for name, value in entries.items() if optimizers.has_rows(name, value, len(piece))]
        return entries, {
            name: entries.pop(name).to_dense()[placement.block(len(piece), *block)] for name in by_rows
        }

    def read_shared_state(self, optimizer: str) -> dict[Any, Any]:
        return optimizers.shared_state(self._updaters[optimizer].optimizer.state)

    def snapshot(self) -> dict[str, Any]:
        return {
            "pieces": {key: piece for key, piece in self.pieces.items() if key not in self.keyed.weights},
            "keyed": self.keyed.snapshot(),
            "tables": self._tables,
            "trained": self._trained,
            "optimizers": {key: updater.snapshot() for key, updater in self._updaters.items()},
        }

    def resume(self, snapshot: dict[str, Any]) -> None:
        self.make_pieces(snapshot["pieces"])
        for key, sparse in snapshot["tables"].items():
            self.make_table(key, self.pieces[key], sparse)
        self.keyed.resume(snapshot.get("keyed", {}))
        self.make_pieces(self.keyed.weights)
        self._trained = snapshot["trained"]
        for key, saved in snapshot["optimizers"].items():
            self.make_optimizer(key, **saved)
