"""What `.grad` holds for a table. Neither kind lets torch's clipping take a part for the whole."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchdist.embedding import kernels
from torchdist.embedding.kernels.reference import SparseRows
from torchdist.embedding.shards import table_shard
from torchdist.sharding import is_partial

_ADVICE = "Clip with strategy.clip_grad_norm_, and scale losses with prepare(..., precision='fp16')."


def join_terms(parts: list[SparseRows]) -> SparseRows:
    if len(parts) == 1:
        return parts[0]
    sources, first = [], 0
    for part in parts:
        sources.append(part.sources + first)
        first += len(part.vectors)
    scales = None
    if any(part.scales is not None for part in parts):
        scales = torch.cat(
            [part.vectors.new_ones(len(part.ids)) if part.scales is None else part.scales for part in parts]
        )
    ids, vectors = torch.cat([part.ids for part in parts]), torch.cat([part.vectors for part in parts])
    return SparseRows(ids, torch.cat(sources), scales, vectors)


class RowGradient(Tensor):
    """A table's `.grad` under td.optim. It holds only the rows that were used; `to_dense()` reads it.

    It is a tensor only so that every kind of `zero_grad` reaches it.
    """

    parts: list[SparseRows]
    rows: int  # that the ids count through
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, weight: Tensor, rows: int | None = None) -> "RowGradient":
        # Private, but it is how torch documents tensors that have no storage.
        gradient: RowGradient = Tensor._make_wrapper_subclass(
            cls, weight.shape, dtype=weight.dtype, device=weight.device
        )
        gradient.parts, gradient.rows = [], len(weight) if rows is None else rows
        return gradient

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RowGradient({sum(len(part.ids) for part in self.parts)} ids; to_dense() gives the values)"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.zero_.default:
            args[0].parts.clear()
            return args[0]
        if func is torch.ops.aten._foreach_zero_.default:
            for tensor in args[0]:
                tensor.zero_()
            return None
        raise RuntimeError(
            f"{func} cannot be applied to the gradient of a table that td.optim updates, which is kept as a "
            f"list of rows. {_ADVICE} For a penalty on the whole table, use weight_decay. To look at it, "
            "call .to_dense()."
        )

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.to_dense()

    def undo_point(self) -> Callable[[], None]:
        """For `memory.run`, which cannot copy it."""
        return functools.partial(setattr, self, "parts", list(self.parts))

    def terms(self) -> SparseRows:
        if not self.parts:
            nothing = torch.empty(0, dtype=torch.int64, device=self.device)
            return SparseRows(
                nothing, nothing, None, torch.empty(0, self.shape[1], dtype=self.dtype, device=self.device)
            )
        self.parts = [join_terms(self.parts)]
        return self.parts[0]

    def summed(self) -> SparseRows:
        """The same gradient with one vector for each distinct row."""
        terms = self.terms()
        rows, sums = kernels.for_tensor(terms.vectors).sum_terms(terms)
        self.parts = [SparseRows.of(rows, sums)]
        return self.parts[0]

    def to_dense(self, *args: Any, **kwargs: Any) -> Tensor:
        terms = self.summed()
        return terms.vectors.new_zeros(self.rows, self.shape[1]).index_copy_(0, terms.ids, terms.vectors)


class ShardGradient(Tensor):
    """A table's `.grad` under any other optimizer: a dense or sparse gradient of this rank's rows."""

    # `_values` is how GradScaler reaches a sparse gradient; optimizers call `coalesce` first.
    _WHOLE_TABLE_ONLY = (
        "norm",
        "linalg_norm",
        "linalg_vector_norm",
        "_foreach_norm",
        "_values",
        "_amp_foreach_non_finite_check_and_unscale_",
    )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in cls._WHOLE_TABLE_ONLY:
            _refuse(name)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return result.detach() if name == "coalesce" else result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def _refuse(name: str) -> NoReturn:
    raise RuntimeError(f"{name} would see only this rank's rows of a sharded table's gradient. {_ADVICE}")


def guard(weight: Tensor) -> None:
    """Run after autograd has added to a table's `.grad`."""
    if type(weight.grad) is Tensor and is_partial(weight):
        weight.grad = Tensor._make_subclass(ShardGradient, weight.grad)


def deliver(weight: Tensor, terms: SparseRows, accumulates: bool) -> Tensor | None:
    """Hand a gradient to td.optim, or else return it for autograd in the form that the table asks for."""
    shard = table_shard(weight)
    if shard.padding_row is not None:
        kept = terms.ids != shard.padding_row
        terms = SparseRows(
            terms.ids[kept],
            terms.sources[kept],
            None if terms.scales is None else terms.scales[kept],
            terms.vectors,
        )
    by_rows = shard.updater is not None and shard.updater() is not None
    if isinstance(weight.grad, RowGradient) and not by_rows:  # td.optim has been replaced
        weight.grad = weight.grad.to_dense() if weight.grad.parts else None
    if by_rows and accumulates and not weight._backward_hooks:  # a hook must be shown a real tensor
        if weight.grad is None:
            weight.grad = RowGradient(weight)
        if isinstance(weight.grad, RowGradient):
            weight.grad.parts.append(terms)
            return None
    rows, sums = kernels.for_tensor(terms.vectors).sum_terms(terms)
    if shard.sparse:
        # Accumulation may resize them, which is forbidden for memory that NumPy has seen.
        rows, sums = rows.clone(), sums.clone()
        return torch.sparse_coo_tensor(
            rows[None], sums, weight.shape, check_invariants=False, is_coalesced=True
        )
    return torch.zeros_like(weight).index_copy_(0, rows, sums)
