"""Now and then: whether the user's own objects are the same on every rank. A lost rank takes its own away."""

from torch import Tensor

from torchdist import values
from torchdist.checkpoint import items
from torchdist.checkpoint.shares import digest
from torchdist.checkpoint.training import Training

_LONGEST_GAP = 512  # steps. Up to there the gaps double
_LARGEST_COMPARED = 1 << 20  # bytes


def own_items(held: list[items.Item], training: Training) -> list[items.Item]:
    """Those that the strategy does not keep alike."""
    prepared = {id(module) for model in training.models() for module in model.modules()}
    return [
        each for each in held if each.kind in ("object", "dict", "module") and id(each.held) not in prepared
    ]


def is_due(steps_since_start: int) -> bool:
    return steps_since_start.bit_count() == 1 or steps_since_start % _LONGEST_GAP == 0


def _digest_of(item: items.Item) -> str | None:
    encoder = values.Encoder()
    try:
        tree = encoder.encode(dict(item.held) if item.kind == "dict" else item.held.state_dict(), item.name)
    except (TypeError, RuntimeError):  # it cannot be saved or is sharded, which a save deals with
        return None
    small = [
        each for each in encoder.tensors.values() if type(each) is Tensor and each.nbytes <= _LARGEST_COMPARED
    ]
    return digest(tree, small)


def differing(own: list[items.Item], training: Training) -> str | None:
    """The name of one that differs. All ranks call it."""
    everyones = training.comm.gather_values(list(map(_digest_of, own)), "checkpointer.step()") if own else []
    return next((item.name for n, item in enumerate(own) if len({each[n] for each in everyones}) > 1), None)
