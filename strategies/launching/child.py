"""One replica of `td.launch`."""

import contextlib
import os
import pickle
import sys
import time
import traceback
from multiprocessing.connection import Connection

from torchdist import context
from torchdist.errors import Dismissed
from torchdist.strategies.factory import get_strategy
from torchdist.strategies.launching import pickling, signals
from torchdist.strategies.launching.processes import die_with_parent
from torchdist.strategies.setup import Setup


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    die_with_parent(int(sys.argv[2]))
    signals.ignore(list(map(int, sys.argv[3:])))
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
