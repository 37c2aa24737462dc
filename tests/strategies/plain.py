"""The oracle: a strategy's calls, as plain PyTorch in one process would make them."""

import contextlib

import torch


class Plain:
    rank, world_size, num_replicas, is_chief = 0, 1, 1, True
    device = torch.device("cpu")
    no_sync = local = staticmethod(contextlib.nullcontext)

    def prepare(self, model, *optimizers, **options):
        return (model, *optimizers) if optimizers else model

    def distribute(self, loader):
        return loader

    def backward(self, loss, count=None, reduction="mean", batch=None, **options):
        loss.backward(**options)

    def clip_grad_norm_(self, parameters, max_norm):
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm)

    def gather(self, value, batch=None):
        return value

    def reduce(self, value, op="mean", count=None, batch=None):
        return value

    def state_dict(self, obj):
        return obj.state_dict()
