"""One replica of `td.launch`."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

from torchdist import context
from torchdist.errors import Dismissed
from torchdist.strategies.factory import get_strategy
from torchdist.strategies.launching import pickling
from torchdist.strategies.setup import Setup


def _die_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)  # the process group is this replica and its loader workers


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    parent = int(sys.argv[2])  # not getppid(): it may have died while torch was being imported
    threading.Thread(target=_die_with_parent, args=(parent,), name="torchdist-orphan", daemon=True).start()
    sys.path[:], sys.argv[:] = pipe.recv()
    work = pipe.recv_bytes()
    strategy, failure = None, None
    try:
        fn, args, name, options = pickle.loads(work)
        strategy = get_strategy(name, **options)
        result = fn(strategy, *args)
        context.part(Setup, strategy).finish(None)
        report = True, pickling.dumps(result), 0.0, ""
    except Dismissed:
        report = True, pickling.dumps(None), 0.0, ""
    except BaseException as error:
        failure, data, when = error, b"", time.monotonic()
        with contextlib.suppress(Exception):
            data = pickling.dumps(error)
        report = False, data, when, traceback.format_exc()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    pipe.send_bytes(pickle.dumps(report))
    if strategy is not None:
        context.part(Setup, strategy).close(failure)


if __name__ == "__main__":
    main()
