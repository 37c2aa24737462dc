"""Refuses the uses of a sharded table that would treat one rank's rows as the whole."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from torchdist.callsite import warn
from torchdist.embedding.gradients import NEEDS_ROW_OPTIMIZER
from torchdist.embedding.shards import TableStore, shard_of, table_shard
from torchdist.embedding.tables import Table
from torchdist.errors import ReplicaMismatchError, dissenters
from torchdist.memory.graphs import walk
from torchdist.optim.base import RowOptimizer
from torchdist.parameters import parameters_of, takes_hooks, uncompiled
from torchdist.sharding import is_partial

_NEED_WHOLE_TENSORS = ("LBFGS", "Adafactor", "Muon")
_ONLY_LOOKUPS = (
    "No rank has the whole of it, so use it only through lookups; for a penalty, use weight_decay."
)


def adopt(model: nn.Module, optimizers: Iterable[Optimizer], store: TableStore) -> bool:
    """Name and check the model's tables. True if any is spread over several ranks."""
    tables = []
    for name, module in uncompiled(model).named_modules():
        if isinstance(module, Table):
            module.name = module.name or name or None
            shard = table_shard(module.weight)
            if shard.store is not store and (store.shards > 1 or store.rank < 0 or shard.is_partial):
                raise ValueError(
                    f"The table {name or module} was not made under this strategy. Make it after "
                    "get_strategy()."
                )
            if shard.keyed is not None:
                store.key_store()  # which raises if it has none
                shard.store.global_step, shard.keyed.name = (
                    store.global_step,
                    f"The table {module.name or module}",
                )
            tables.append(module)
        elif any(
            shard.is_partial or shard.store.rank < 0
            for shard in filter(None, map(shard_of, module.parameters(recurse=False)))
        ):
            raise ValueError(f"{name or 'The model'} shares the weight of a sharded table. {_ONLY_LOOKUPS}")
    for optimizer in optimizers:
        adopt_optimizer(optimizer)
    is_spread = any(is_partial(table.weight) for table in tables)
    if is_spread and store.peers.size > 1:
        _compare(tables, optimizers, store)
    return is_spread


def adopt_optimizer(optimizer: Optimizer) -> None:
    for shard in filter(None, map(shard_of, parameters_of(optimizer))):
        if shard.is_keyed and not isinstance(optimizer, RowOptimizer):
            raise ValueError(f"This {type(optimizer).__name__} is not from td.optim. {NEEDS_ROW_OPTIMIZER}")
        if shard.is_partial and any(kind.__name__ in _NEED_WHOLE_TENSORS for kind in type(optimizer).__mro__):
            raise ValueError(
                f"{type(optimizer).__name__} needs whole tensors, which no rank has of a sharded table. "
                "Give the tables an optimizer of their own, from td.optim."
            )
        if shard.is_partial and not takes_hooks(optimizer):
            raise ValueError(
                f"{type(optimizer).__name__} wraps another optimizer, and would save one rank's rows of a "
                "sharded table as the whole. Give the tables an optimizer of their own, and pass that to "
                "prepare too."
            )
        if not isinstance(optimizer, RowOptimizer):
            shard.updater = None


def _compare(tables: list[Table], optimizers: Iterable[Optimizer], store: TableStore) -> None:
    loads = [
        [table_shard(table.weight).loads, *(bool(each.state.get(table.weight)) for each in optimizers)]
        for table in tables
    ]
    corners = [table.weight.detach()[:2, :8].reshape(-1).tolist() for table in tables]
    all_loads, all_corners = zip(*store.peers.gather_values([loads, corners], "prepare()"), strict=True)
    if odd := dissenters(all_loads):
        raise ReplicaMismatchError(
            f"Ranks 0 and {odd[0]} differ in their tables, or in whether they loaded a table's or its "
            "optimizer's state. Each rank loads only its own rows, so call load_state_dict on every rank.",
            odd,
        )
    for table, first, second in zip(tables, all_corners[0], all_corners[1], strict=True):
        if first == second and len(set(first)) > 1:
            warn(
                f"The table {table.name or table} starts with the same rows on ranks 0 and 1, as happens "
                "when ranks that are seeded alike each fill table.weight. Pass initializer= to the table "
                "instead."
            )


def check_only_looked_up(loss: Tensor) -> None:
    for node in walk([loss.grad_fn]):
        for child, _ in () if node.name() == "LookupFunctionBackward" else node.next_functions:
            if (leaf := getattr(child, "variable", None)) is not None and shard_of(leaf) and is_partial(leaf):
                raise ValueError(f"The loss uses a sharded table's weight directly. {_ONLY_LOOKUPS}")
