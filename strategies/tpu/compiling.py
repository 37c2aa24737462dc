"""Mends `torch.compile(backend="openxla")`, which in torch_xla 2.9 can mistake an input for a constant.

Its bridge finds a graph's inputs by a tensor id that their buffer carries, and that cloning overwrites. So if
two graphs take one tensor, as on both sides of a graph break, the second keeps the first batch's value for
good. This can go once `test_a_graph_break_does_not_freeze_an_input` passes without it.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchdist.patches import Change, Patches


def _matching_by_buffer(extract: Callable[..., Any], model: Any, *rest: Any) -> Any:
    import torch_xla

    torch_xla.sync(reset_scope=False)  # as `extract` is about to, so that every argument has a buffer
    buffers = torch_xla._XLAC._get_tensors_handle
    arguments = buffers([each for each in model.xla_args if isinstance(each, Tensor)])
    extracted = extract(model, *rest)
    matcher = next(each for each in extracted if hasattr(each, "arg_idxs"))
    for place, constant in enumerate(matcher.graph_input_xla_values):
        if matcher.arg_idxs[place] is None and (buffer := buffers([constant])[0]) in arguments:
            matcher.arg_idxs[place], matcher.graph_input_xla_values[place] = arguments.index(buffer), None
    return extracted


def mend_inputs(patches: Patches) -> None:
    from torch_xla._dynamo import dynamo_bridge

    mended = functools.partial(_matching_by_buffer, dynamo_bridge.extract_graph_helper)
    patches.set(Change.XLA_INPUTS, dynamo_bridge, "extract_graph_helper", mended)
