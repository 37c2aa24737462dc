"""Optimizers for a whole model that, on its sharded tables, touch only the rows used."""

from torchdist.optim.optimizers import SGD, Adagrad, Adam, RowwiseAdagrad

__all__ = ["SGD", "Adagrad", "Adam", "RowwiseAdagrad"]
