"""The worker's side of an optimizer that runs on the servers."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from torchdist import gpu
from torchdist.callsite import warn
from torchdist.eager import eager
from torchdist.embedding.shards import shard_of
from torchdist.parameters import parameters_of
from torchdist.patches import Change
from torchdist.regions import Region, Stored
from torchdist.sharding import Placed, global_shape, sharding_of
from torchdist.strategies.common import models
from torchdist.strategies.parameter_server import keyed, optimizers, tables
from torchdist.strategies.parameter_server.copies import Copies
from torchdist.strategies.parameter_server.gradients import ServerSync
from torchdist.strategies.parameter_server.optimizers import Group
from torchdist.strategies.parameter_server.placement import Piece, need_of
from torchdist.strategies.parameter_server.servers import Servers
from torchdist.strategies.setup import Setup
from torchdist.updater import State, Updater, as_replicated, gathered, is_per_element, stored_options
from torchdist.values import read_all


def _refuse_partial_state(*_: object) -> NoReturn:
    raise RuntimeError(
        "This optimizer's state is on the parameter servers. Call strategy.state_dict(optimizer) to get it."
    )


def _goes_by_rows(piece: Piece, parameter: Tensor, key: str, value: Any) -> bool:
    return (
        piece.rows is not None
        and is_per_element(key, value)
        and value.shape[:1] == global_shape(parameter)[:1]
    )


class _NoState(collections.defaultdict[Any, Any]):
    """A worker's `optimizer.state`, which notes that the loop means to reset the servers'."""

    was_cleared = False

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, Tensor):
            warn(
                "optimizer.state is empty here, because this optimizer's state is on the parameter "
                "servers. Read it with strategy.state_dict(optimizer), and change it with "
                "optimizer.load_state_dict."
            )
        return super().__missing__(key)

    def clear(self) -> None:
        self.was_cleared = True


class ServerUpdater(Updater):
    """Runs one optimizer's updates on the servers, which hold its state."""

    takes_closure = needs_global_gradients = False

    def __init__(
        self,
        optimizer: Optimizer,
        key: str,
        setup: Setup,
        servers: Servers,
        copies: Copies,
        gradients: ServerSync,
    ) -> None:
        comm, self._soundness, self._gradients = setup.mesh.step, setup.soundness, gradients
        self._key, self._servers, self._copies, self._comm = key, servers, copies, comm
        self._keys: list[dict[int, list[str]]] = []  # for each group, its pieces by server
        self._members: list[list[int]] = []  # the ids of each group's parameters
        self._options_only = False
        groups, description = self._groups(optimizer), optimizers.describe(optimizer)
        states: dict[int, dict[str, State]] = {server: {} for server in groups}
        self._attributes = copy.deepcopy(description["attributes"])
        for parameter, entries in optimizer.state.items():
            for piece in copies.pieces(parameter) if isinstance(parameter, Tensor) else ():
                if entries and (shard := shard_of(parameter)) is not None and shard.is_keyed:
                    states[piece.server][piece.key] = keyed.state_for(shard, piece.server, entries)
                    continue
                states[piece.server][piece.key] = {
                    name: piece.of(value.to_dense())
                    if _goes_by_rows(piece, parameter, name, value)
                    else value
                    for name, value in entries.items()
                }
        arguments = {
            server: {
                "key": key,
                "description": description,
                "groups": groups[server],
                "state": states[server],
                "shared": optimizers.shared_state(optimizer.state),
            }
            for server in groups
        }
        form = [description["class"], *(sorted(keys.items()) for keys in self._keys)]
        servers.declare(key, form, "make_optimizer", arguments)
        self._no_state = optimizer.state = _NoState(dict)
        loading = optimizer.register_load_state_dict_post_hook(self._send_loaded_state)
        reading = optimizer.register_state_dict_pre_hook(
            lambda _: None if self._options_only else _refuse_partial_state()
        )
        setup.patches.hook(Change.SHARDED_STATE, optimizer, loading, reading)
        setup.patches.wrap(Change.SHARDED_STATE, optimizer, "__getstate__", _refuse_partial_state)

    @property
    def _source(self) -> str:
        return f"crew {self._servers.rank // self._comm.size}"  # journals hold this word

    def owns_state(self, optimizer: Optimizer) -> bool:
        return True

    def _groups(self, optimizer: Optimizer) -> dict[int, list[Group]]:
        """As each server has them."""
        members = [list(map(id, group["params"])) for group in optimizer.param_groups]
        if members[: len(self._members)] != self._members:
            raise RuntimeError(
                "The optimizer's groups have lost or gained parameters since the servers were given them. "
                "Use add_param_group to add some, and requires_grad_(False) to stop training others."
            )
        self._members = members
        if len(optimizer.param_groups) > len(self._keys):
            for parameter in parameters_of(optimizer):
                if not (self._copies.knows(parameter) or shard_of(parameter)):
                    raise models.stranger(parameter)
            self._copies.require(need_of(optimizer), list(parameters_of(optimizer)))
            for group in optimizer.param_groups[len(self._keys) :]:
                self._keys.append({})
                for piece in (piece for each in group["params"] for piece in self._copies.pieces(each)):
                    self._keys[-1].setdefault(piece.server, []).append(piece.key)
        options = list(map(optimizers.options_of, optimizer.param_groups))
        return {
            server: [
                {**each, "params": keys.get(server, [])}
                for each, keys in zip(options, self._keys, strict=True)
            ]
            for server in range(self._servers.count)
        }

    # Stepping

    def _pushes(
        self, optimizer: Optimizer, gradient_of: Callable[[Tensor], Tensor | None]
    ) -> dict[int, dict[str, Any]]:
        parameters, downloads = list(parameters_of(optimizer)), gpu.Downloads()
        found, cuts = list[tuple[Piece, Any]](), []
        for parameter in parameters:
            if shard_of(parameter):
                cuts.append(tables.start_gradient(parameter, downloads))
            elif (local := gradient_of(parameter)) is not None:
                local = downloads.start(local.coalesce() if local.is_sparse else local)
                found += [(piece, piece.of(local)) for piece in self._copies.pieces(parameter)]
        edits = self._copies.edits(parameters, downloads)
        found += [part for cut in cuts for part in cut()]
        involved = sorted({0, *edits, *(server for keys in self._keys for server in keys)})
        pushes = {server: {"gradients": {}, "edits": edits.get(server, {})} for server in involved}
        for piece, gradient in found:
            pushes[piece.server]["gradients"][piece.key] = gradient
        return pushes

    def _changed_attributes(self, optimizer: Optimizer) -> dict[str, Any]:
        now, known = optimizers.attributes_of(optimizer), self._attributes
        changed = {
            key: value
            for key, value in now.items()
            if key not in known or optimizers.differs(known[key], value)
        }
        known.update(copy.deepcopy(changed))
        return changed

    def _send_reset(self, optimizer: Optimizer) -> None:
        if optimizer.state is not self._no_state or self._no_state.was_cleared:
            self._send_loaded_state(optimizer)

    @eager
    def apply(self, optimizer: Optimizer, step: Callable[[], Any], overflow: Tensor | None) -> None:
        servers = self._servers
        if isinstance(servers.consistency, int):
            servers.call(0, "await_turn", bound=servers.consistency)
        if self._gradients.has_rows and not overflow:
            Optimizer.profile_hook_step(self._send_update)(optimizer)  # which runs its hooks
        else:
            with servers.lock:  # a step without an update still counts towards the staleness bound
                servers.call(0, "skip_step", tag=servers.tag(self._source))
        vars(optimizer)["_opt_called"] = True  # or schedulers warn that it has never stepped

    def _send_update(self, optimizer: Optimizer) -> None:
        self._send_reset(optimizer)
        attributes = self._changed_attributes(optimizer)
        servers, members, groups = self._servers, self._comm.size, self._groups(optimizer)
        pushes = self._pushes(optimizer, self._gradients.for_step(optimizer))
        self._soundness.confirm(optimizer)  # free, since the host has just waited for the gradients
        inbox = self._copies.inbox(parameters_of(optimizer))
        growing = [shard for shard in map(shard_of, parameters_of(optimizer)) if shard and shard.is_keyed]
        clock = {"global_step": growing[0].store.step_now(growing[0].keys)} if growing else {}
        with servers.lock:
            which = {"tag": servers.tag(self._source), "members": members}

            def commit(chosen: dict[int, Any]) -> dict[int, Any]:
                update = {**which, "optimizer": self._key, "attributes": attributes, **clock}
                arguments = {
                    server: {
                        **update,
                        "push": push,
                        "groups": groups[server],
                        "counts": server == 0,
                    }
                    for server, push in chosen.items()
                }
                return servers.call_each("step", arguments, inbox.targets)

            if members == 1:
                results = commit(pushes)
            else:
                # Nothing is applied until all agree, so a lost or stray replica leaves no half-made step.
                servers.call_each(
                    "stage",
                    {server: {**which, "push": each} for server, each in pushes.items()},
                )
                self._gradients.agree(f"optimizer.step() of {self._key}")
                results = commit(dict.fromkeys(pushes))
                if lost := {server: pushes[server] for server, result in results.items() if result is None}:
                    results |= commit(lost)
        self._copies.receive(inbox, results.values())
        if growing:
            keyed.ServerKeys(servers, self._comm).evict(growing, [each["sizes"] for each in results.values()])
        for result in results.values():
            for number, options in result["options"].items():
                if number < len(optimizer.param_groups):
                    optimizer.param_groups[number].update(options)

    # State

    @contextlib.contextmanager
    def _without_servers(self) -> Iterator[None]:
        """Inside, `state_dict` and `load_state_dict` leave the servers out."""
        self._options_only = True
        try:
            yield
        finally:
            self._options_only = False

    def _home(self, optimizer: Optimizer) -> int:
        """The server whose state that belongs to no parameter counts."""
        return self._copies.pieces(next(parameters_of(optimizer)))[0].server

    def _fetch_state(self, optimizer: Optimizer, part: int, parts: int) -> dict[str, Any]:
        """Its `state_dict`, with that part of the rows of whatever is cut."""
        with self._without_servers():
            whole = optimizer.state_dict()
        asked: dict[int, dict[str, Any]] = {}
        for parameter in parameters_of(optimizer):
            for piece in self._copies.pieces(parameter):
                blocks = asked.setdefault(piece.server, {"optimizer": self._key, "blocks": {}})["blocks"]
                blocks[piece.key] = None if piece.rows is None and not shard_of(parameter) else [part, parts]
        found = self._servers.call_each("read_state", asked)
        whole["state"].update(
            self._servers.call(self._home(optimizer), "read_shared_state", optimizer=self._key)
        )
        for position, parameter in enumerate(parameters_of(optimizer)):
            state: State = {}
            if is_keyed := sharding_of(parameter).is_keyed:
                state = keyed.placed_state(
                    [found[each.server][each.key] for each in self._copies.pieces(parameter)]
                )
            for piece in () if is_keyed else self._copies.pieces(parameter):
                entries, blocks = found[piece.server][piece.key]
                state |= as_replicated(entries)
                for name, block in blocks.items():
                    placed = state.setdefault(
                        name, Placed(block, tables.Fetched(global_shape(parameter)[0], []))
                    )
                    placed.sharding.fetched.append((Region(piece.block(part, parts), True), block))
            if state:
                whole["state"][position] = state
        return whole

    def state(self, optimizer: Optimizer) -> State:
        return self._fetch_state(optimizer, self._comm.rank, self._comm.size)

    def full_state(self, optimizer: Optimizer) -> State:
        return gathered(self._fetch_state(optimizer, 0, 1))

    def load(self, optimizer: Optimizer, stored: State) -> None:
        with self._without_servers():
            optimizer.load_state_dict(stored_options(optimizer, stored))
        if self._servers.takes_restore:
            self._send_state(optimizer, stored["state"], self._comm.rank, self._comm.size)

    def _send_state(self, optimizer: Optimizer, states: dict[Any, Any], part: int, parts: int) -> None:
        """Replace the servers' state, by the parameters' positions, for every `parts`th piece."""
        groups = self._groups(optimizer)
        if part == 0:
            shared = read_all({key: value for key, value in states.items() if not isinstance(key, int)})
            self._servers.call(
                self._home(optimizer), "write_shared_state", optimizer=self._key, shared=shared
            )
        pieces = [
            (piece, parameter, states.get(position, {}))
            for position, parameter in enumerate(parameters_of(optimizer))
            for piece in self._copies.pieces(parameter)
        ]
        for piece, parameter, state in pieces[part::parts]:
            if (shard := shard_of(parameter)) is not None and shard.is_keyed:
                for arguments in keyed.state_writes(shard, piece.server, state):
                    self._write_state(piece.server, groups, arguments)
                continue
            by_rows = {
                name: value for name, value in state.items() if _goes_by_rows(piece, parameter, name, value)
            }
            entries = read_all({name: value for name, value in state.items() if name not in by_rows})
            for start, rows in piece.chunks(global_shape(parameter)) if by_rows else [(0, range(0))]:
                blocks = {
                    name: value.read(Region(rows, True))
                    if isinstance(value, Stored)
                    else piece._replace(rows=rows).of(value.to_dense())
                    for name, value in by_rows.items()
                }
                arguments = {"key": piece.key, "start": start, "entries": entries, "blocks": blocks}
                self._write_state(piece.server, groups, arguments)

    def _write_state(self, server: int, groups: dict[int, list[Group]], arguments: dict[str, Any]) -> None:
        # The groups list every tensor, so each server is sent them only once.
        self._servers.call(
            server, "write_state", optimizer=self._key, groups=groups.pop(server, []), **arguments
        )

    def _send_loaded_state(self, optimizer: Optimizer) -> None:
        states = {
            position: optimizer.state.get(each, {}) for position, each in enumerate(parameters_of(optimizer))
        }
        states |= optimizers.shared_state(optimizer.state)
        self._no_state = optimizer.state = _NoState(dict)
        if self._comm.rank == 0 and not self._options_only:
            self._send_state(optimizer, states, 0, 1)
