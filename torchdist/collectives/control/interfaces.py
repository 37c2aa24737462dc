"""This host's network interfaces and their addresses."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

_SIOCGIFADDR = 0x8915


def _ipv4_addresses() -> dict[str, str]:
    found = {}
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[name] = socket.inet_ntoa(reply[20:24])
    return found


def interface_of(address: str) -> str | None:
    if ":" in address:
        with contextlib.suppress(OSError):
            digits = ipaddress.ip_address(address).packed.hex()
            rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
            return next((row[-1] for row in rows if row[0] == digits), None)
    return next((name for name, each in _ipv4_addresses().items() if each == address), None)


def outward_address() -> str:
    """Where other hosts should reach this one: at the interface that gloo is told to use, or the first."""
    addresses = _ipv4_addresses()
    named = addresses.get(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0])
    return named or next((each for each in addresses.values() if not each.startswith("127.")), "127.0.0.1")
