"""What `.grad` holds for a table. Neither kind lets torch's clipping take a part for the whole."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchdist import trees
from torchdist.embedding import kernels
from torchdist.embedding.kernels.forms import IDS, Terms
from torchdist.embedding.shards import table_shard
from torchdist.sharding import is_partial

_ADVICE = "Clip with strategy.clip_grad_norm_, and scale losses with prepare(..., precision='fp16')."
NEEDS_ROW_OPTIMIZER = (
    "A table that grows (num_embeddings=None) moves its rows, which only td.optim.SGD, Adagrad, "
    "RowwiseAdagrad and Adam can follow. Use one of them, for the whole model or for the table."
)


class RowGradient(Tensor):
    """A table's `.grad` under td.optim. It holds only the rows that were used; `to_dense()` reads it.

    It is a tensor only so that every kind of `zero_grad` reaches it.
    """

    parts: list[Terms]
    rows: int | None  # that the ids count through; None if they are keys
    padding: int | None  # an id that gets no gradient
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, weight: Tensor, rows: int | None, padding: int | None = None) -> "RowGradient":
        # Private, but it is how torch documents tensors that have no storage.
        gradient: RowGradient = Tensor._make_wrapper_subclass(
            cls, weight.shape, dtype=weight.dtype, device=weight.device
        )
        gradient.parts, gradient.rows, gradient.padding = [], rows, padding
        return gradient

    def __repr__(self) -> str:  # type: ignore[override]
        count = sum(int(part.spans[:, IDS].sum()) for part in self.parts)
        return f"RowGradient({count} ids; to_dense() gives the values)"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.zero_.default:
            args[0].parts.clear()
            return args[0]
        if func is torch.ops.aten._foreach_zero_.default:
            for tensor in args[0]:
                tensor.zero_()
            return None
        if any(getattr(each, "rows", 0) is None for each in trees.tensors(args)):
            raise RuntimeError(f"{func} cannot be applied to this gradient. {NEEDS_ROW_OPTIMIZER} {_ADVICE}")
        raise RuntimeError(
            f"{func} cannot be applied to the gradient of a table that td.optim updates, which is kept as a "
            f"list of rows. {_ADVICE} For a penalty on the whole table, use weight_decay. To look at it, "
            "call .to_dense()."
        )

    def __deepcopy__(self, memo: Any) -> Tensor | None:
        return None if self.rows is None else self.to_dense()

    def undo_point(self) -> Callable[[], None]:
        """For `memory.run`, which cannot copy it."""
        return functools.partial(setattr, self, "parts", list(self.parts))

    def summed(self) -> tuple[Tensor, Tensor]:
        """As `sum_terms`. Writing to the sums changes this gradient."""
        ids, sums = sum_terms(self.parts, self, self.padding)
        self.parts = [Terms.of(ids, sums)]
        return ids, sums

    def to_dense(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.rows is None:
            raise RuntimeError("The gradient of a table that grows has no dense form.")
        ids, sums = sum_terms(self.parts, self, self.padding)
        return sums.new_zeros(self.rows, self.shape[1]).index_add_(0, ids, sums)


def sum_terms(parts: Sequence[Terms], like: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
    """The distinct ids, sorted, and the gradient of each. The last id may repeat, with gradients of 0."""
    if not parts:
        ids = torch.empty(0, dtype=torch.int64, device=like.device)
        return ids, ids.new_empty(0, like.shape[1], dtype=like.dtype)
    ids, sums = kernels.for_tensor(parts[0].vectors).sum_terms(parts, like.shape[1])
    return ids, sums if padding is None else sums.masked_fill_((ids == padding)[:, None], 0)


def exactly(ids: Tensor, sums: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
    """Copies of `sum_terms`' results, without the repeats and the padding row. It waits for a GPU."""
    is_kept = torch.ones_like(ids, dtype=torch.bool) if padding is None else ids != padding
    is_kept[1:] &= ids[1:] != ids[:-1]
    places = is_kept.nonzero()[:, 0]
    return ids[places], sums[places]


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


def deliver(weight: Tensor, terms: Terms, accumulates: bool) -> Tensor | None:
    """Hand a gradient to td.optim, or else return it for autograd in the form that the table asks for."""
    shard = table_shard(weight)
    by_rows = shard.is_keyed or (shard.updater is not None and shard.updater() is not None)
    if isinstance(weight.grad, RowGradient) and not by_rows:  # td.optim has been replaced
        weight.grad = weight.grad.to_dense() if weight.grad.parts else None
    if by_rows and accumulates and not weight._backward_hooks:  # a hook must be shown a real tensor
        if weight.grad is None:
            weight.grad = RowGradient(weight, None if shard.is_keyed else weight.shape[0], shard.padding_row)
        if isinstance(weight.grad, RowGradient):
            weight.grad.parts.append(terms)
            return None
    if shard.keyed is not None:
        if accumulates:
            raise RuntimeError(
                f"{shard.keyed.name} has no dense gradient, so its weight can have no hook, and its .grad "
                "can only be set to None. Put the hook on the lookup's result."
            )
        return None
    rows, sums = sum_terms([terms], weight, shard.padding_row)
    if shard.sparse:
        rows, sums = exactly(rows, sums, shard.padding_row)
        return torch.sparse_coo_tensor(
            rows[None], sums, weight.shape, check_invariants=False, is_coalesced=True
        )
    return torch.zeros_like(weight).index_add_(0, rows, sums)
