"""What a caller must find out about a server's address without ZeroMQ."""

import contextlib
import socket

Address = tuple[str, int]


def resolved(address: Address | None) -> Address | None:
    """With a number for its name, since ZeroMQ must be told if it is IPv6. IPv4 comes first."""
    with contextlib.suppress(OSError, UnicodeError):
        if address is not None:
            found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
            return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0]), address[1]
    return None


def speaks_zeromq(address: Address) -> bool:
    """A server greets whoever connects. A proxy that has no server behind it yet hangs up instead."""
    with contextlib.suppress(OSError), socket.create_connection(address, 1) as connection:
        return connection.recv(1) == b"\xff"
    return False
