"""The one description that every launcher's variables resolve to."""

from dataclasses import dataclass


def is_loopback(host: str | None) -> bool:
    return host is not None and (host.lower() in ("localhost", "::1") or host.startswith("127."))


@dataclass(frozen=True)
class Cluster:
    """This process's place in the job. `host` and `port` are where the ranks meet."""

    launcher: str = "none"
    rank: int = 0  # within the role
    world_size: int = 1  # training processes
    local_rank: int = 0
    local_world_size: int | None = 1  # None where the launcher does not say
    node_rank: int | None = None
    host: str | None = None
    port: int | None = None
    role: str = "worker"  # or "ps", or "evaluator"
    servers: tuple[str, ...] = ()
    spans_hosts: bool | None = None  # servers included, where the launcher lists their addresses
    reason: str = "no launcher's variables are set"

    @property
    def on_one_host(self) -> bool:
        """Whether the launcher says that every rank is on this host."""
        return self.local_world_size == self.world_size
