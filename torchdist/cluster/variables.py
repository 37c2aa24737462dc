"""Reads a launcher's variables. Every complaint names the variable, the fault and the fix."""

import zlib
from collections.abc import Mapping

MAX_RANKS = 1_000_000


def is_whole(text: str, low: int, high: int) -> bool:
    """Whether it spells a number in that range, in plain digits."""
    return text.isascii() and text.isdigit() and len(text) < 10 and low <= int(text) <= high


class Variables:
    """Reads a launcher's environment variables. Its errors end with `fix`."""

    def __init__(self, environ: Mapping[str, str], fix: str) -> None:
        self._environ, self.fix = environ, fix

    def text(self, name: str) -> str:
        return self._environ.get(name, "").strip()

    def fault(self, name: str, what: str) -> ValueError:
        return ValueError(f"{name}={self.text(name)[:60]!r} {what}. {self.fix}")

    def integer(self, name: str, low: int, high: int) -> int | None:
        text = self.text(name)
        if text and not is_whole(text, low, high):
            raise self.fault(name, f"must be a whole number from {low} to {high}")
        return int(text) if text else None

    def require(self, *names: str, found: str) -> None:
        if missing := [name for name in names if not self.text(name)]:
            raise ValueError(
                f"The launcher's variables are half set: found {found} but not {', '.join(missing)}. "
                f"{self.fix}"
            )

    def port(self, job: str) -> int:
        """MASTER_PORT, or else one that differs between jobs and lies below the kernel's own range."""
        return self.integer("MASTER_PORT", 1, 65535) or 20000 + zlib.crc32(job.encode()) % 9000
