"""Reads a launcher's variables. Every complaint names the variable, the fault and the fix."""

import contextlib
import difflib
import ipaddress
import re
import zlib
from collections.abc import Mapping

from torchdist import arguments

MAX_RANKS = 1_000_000

_HOST_AND_PORT = re.compile(
    r"(?:(?:tcp|grpc|https?)://)?(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?/?", re.IGNORECASE
)


def is_whole(text: str, low: int, high: int) -> bool:
    """Whether it spells a number in that range, in plain digits."""
    return text.isascii() and text.isdigit() and len(text) < 10 and low <= int(text) <= high


def split_address(text: str) -> tuple[str, int | None] | None:
    """The host, and the port if it has one. None if it is no address."""
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(text)
        return text, None
    if (found := _HOST_AND_PORT.fullmatch(text)) is None or not is_whole(found[3] or "1", 1, 65535):
        return None
    return found[1] or found[2], int(found[3]) if found[3] else None


def host_of(text: str) -> str:
    """Of an address from a TPU's variables, which may have further fields after colons."""
    address = split_address(text)
    return text.partition(":")[0] if address is None else address[0]


class Variables:
    """Reads a launcher's environment variables. Its errors end with `fix`."""

    def __init__(self, environ: Mapping[str, str], fix: str) -> None:
        self._environ, self.fix = environ, fix

    def text(self, name: str) -> str:
        return arguments.variable(name, self._environ)

    def fault(self, name: str, what: str) -> ValueError:
        return ValueError(f"{name}={self._environ.get(name, '').strip()[:60]!r} {what}. {self.fix}")

    def integer(self, name: str, low: int, high: int) -> int | None:
        text = self.text(name)
        if text and not is_whole(text, low, high):
            raise self.fault(name, f"must be a whole number from {low} to {high}")
        return int(text) if text else None

    def require(self, *names: str, found: str) -> None:
        if missing := [name for name in names if not self.text(name)]:
            slips = "".join(
                f"Is {slip} meant for {name}? " for name in missing if (slip := self.slip_for(name))
            )
            raise ValueError(
                f"The launcher's variables are half set: found {found} but not {', '.join(missing)}. "
                f"{slips}{self.fix}"
            )

    def slip_for(self, name: str) -> str | None:
        """A variable that is set, and is this one misspelt."""
        known = {"MASTER_ADDR", "MASTER_PORT", name}
        others = {key.strip().upper(): key for key in self._environ if key not in known}
        return next((others[each] for each in difflib.get_close_matches(name, others, 1, 0.85)), None)

    def _address(self) -> tuple[str, int | None]:
        if not (text := self.text("MASTER_ADDR")):
            return "", None
        if (address := split_address(text)) is None:
            raise ValueError(
                f"MASTER_ADDR={text[:60]!r} is not one host. Set it to the name or address of rank 0's host "
                "alone; under SLURM that is $(scontrol show hostnames | head -n 1)."
            )
        return address

    def host(self) -> str:
        """MASTER_ADDR, or nothing."""
        return self._address()[0]

    def given_port(self, low: int = 1) -> int | None:
        """MASTER_PORT, or the one in MASTER_ADDR."""
        port, inside = self.integer("MASTER_PORT", low, 65535), self._address()[1]
        if inside is not None and port not in (None, inside):
            raise self.fault("MASTER_ADDR", f"has a port, and MASTER_PORT is another, {port}")
        return inside or port

    def port(self, job: str) -> int:
        """MASTER_PORT, or else one that differs between jobs and lies below the kernel's own range."""
        return self.given_port() or 20000 + zlib.crc32(job.encode()) % 9000
