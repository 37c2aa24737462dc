"""Keeps a forked child, such as a loader's worker, from collecting its parent's garbage.

That may hold the store or the gloo groups of ranks that the parent has left. Their destructors join threads
that did not survive the fork, and so crash or hang the child.
"""

import functools
import gc
import os
import threading

_forking = threading.local()


def _pause_collector() -> None:
    """Or another library's fork hook could start a collection before ours has run."""
    _forking.was_collecting = gc.isenabled()
    gc.disable()


def _resume_collector() -> None:
    if _forking.was_collecting:
        gc.enable()


def _freeze_inherited() -> None:
    gc.freeze()
    _resume_collector()


@functools.cache
def protect_children() -> None:
    """From now on, a child's collector looks only at the objects that the child has made."""
    os.register_at_fork(
        before=_pause_collector, after_in_parent=_resume_collector, after_in_child=_freeze_inherited
    )
