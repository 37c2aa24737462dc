"""How long a peer may be silent, and telling a network outage that has ended from one that goes on."""

import contextlib
import math
import socket
import time
from collections.abc import Callable

from torchdist import arguments, clock
from torchdist.collectives.control import wire

_LONGEST_BACKOFF = 120.0  # seconds between TCP's retransmissions, on Linux
_KNOCK_SECONDS = 0.5


def silence_limit(default: float = math.inf) -> float:
    """Seconds of silence after which a peer counts as lost. By default only `timeout` ends the wait."""
    text = arguments.variable("TORCHDIST_SILENCE_LIMIT") or str(default)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 1:
        raise ValueError(f"TORCHDIST_SILENCE_LIMIT={text!r} must be a number of seconds, at least 1.")
    return seconds


def knock(address: tuple[str, int], token: str, silent_for: float, is_over: Callable[[], bool]) -> None:
    """Try new connections to a silent monitor until one gets through, and then stop the deadlines a while.

    TCP doubles its pause after each lost packet, so after an outage of 30 s it stays silent until 52 s.
    """
    start, was_cut = time.monotonic() - silent_for, False
    while not is_over():
        try:
            connection = socket.create_connection(address, _KNOCK_SECONDS)
        except ConnectionRefusedError:
            return
        except OSError as error:
            was_cut = True
            time.sleep(0 if isinstance(error, TimeoutError) else _KNOCK_SECONDS)
            continue
        with connection, contextlib.suppress(OSError):
            if was_cut:  # or else the monitor's process is paused, and its kernel answers
                clock.hold(seconds := min(time.monotonic() - start + 1, _LONGEST_BACKOFF))
                connection.sendall(
                    wire.encode({"type": "outage", "token": token, "seconds": seconds}), socket.MSG_NOSIGNAL
                )
        return
