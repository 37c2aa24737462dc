"""Chooses the strategy from the arguments, the environment and the launcher."""

import os
import weakref
from typing import Any

from torchdist import arguments, context
from torchdist import cluster as clusters
from torchdist.cluster import Cluster
from torchdist.collectives.control.job import DEFAULT_TIMEOUT
from torchdist.collectives.world import World
from torchdist.strategies import relaunch, settings
from torchdist.strategies.base import Strategy, accepted_options
from torchdist.strategies.mirrored import MirroredStrategy, MultiWorkerMirroredStrategy
from torchdist.strategies.one_device import DefaultStrategy, OneDeviceStrategy
from torchdist.strategies.parameter_server import ParameterServerStrategy
from torchdist.strategies.setup import Setup
from torchdist.strategies.tpu import TPUStrategy, detection

STRATEGIES: dict[str, type[Strategy]] = {
    kind.name: kind
    for kind in (
        OneDeviceStrategy,
        MirroredStrategy,
        MultiWorkerMirroredStrategy,
        ParameterServerStrategy,
        TPUStrategy,
    )
}

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "TF_CONFIG")
_default: list[Strategy] = []
# The environment as each strategy read it.
_environments: "weakref.WeakKeyDictionary[Strategy, dict[str, str]]" = weakref.WeakKeyDictionary()


def choose(name: str | None, options: dict[str, Any]) -> type[Strategy] | None:
    """The strategy that was asked for by name, if any, with its arguments checked."""
    settings.refuse_unknown(options)
    chosen = name if name is not None else arguments.variable("TORCHDIST_STRATEGY") or None
    if chosen is None:
        return None
    if not isinstance(chosen, str) or (kind := STRATEGIES.get(arguments.keyword(chosen))) is None:
        source = " in TORCHDIST_STRATEGY" if name is None else ""
        raise ValueError(f"Unknown strategy {chosen!r}{source}. Use one of: {', '.join(STRATEGIES)}.")
    if name is not None:
        given = (option for option, value in options.items() if value is not None)
        settings.refuse_foreign(kind.name, accepted_options(kind), given)
    return kind


def _environment() -> dict[str, str]:
    return {
        key: value
        for key, value in os.environ.items()
        if key.startswith("TORCHDIST_") or key in _LAUNCHER_VARIABLES
    }


def _serves(strategy: Strategy, kind: type[Strategy] | None, options: dict[str, Any]) -> bool:
    """Whether the open strategy is the one that is asked for again."""
    setup = context.part(Setup, strategy)
    given = {option: value for option, value in options.items() if value is not None}
    asked = settings.resolve(tuple(option for option in setup.accepted if option in given), given)
    return (
        kind in (None, type(strategy))
        and _environments.get(strategy) in (None, _environment())
        and asked.items() <= setup.settings.items()
    )


def describe_cluster(options: dict[str, Any]) -> Cluster:
    """With the last `num_ps` processes as servers, unless this one is alone."""
    cluster = clusters.resolve()
    if cluster.world_size == 1 and not cluster.servers:
        return cluster
    return clusters.with_servers(cluster, settings.resolve(("num_ps",), options).get("num_ps"))


def get_strategy(name: str | None = None, **options: Any) -> Strategy:
    """Return the process's strategy, and make it current. Asked for again, it is the same object.

        strategy = td.get_strategy()  # or td.get_strategy("mirrored", device="cpu", timeout=600)

    Args:
        name: "one_device", "mirrored", "multi_worker_mirrored", "parameter_server" or "tpu". By default it is
            `TORCHDIST_STRATEGY`, or else chosen from the launcher's variables.
        options: Such as `device` and `timeout`; docs/launching.md lists them. Each comes from the argument,
            else from `TORCHDIST_<NAME>`.

    Raises ValueError for an unknown name or option, and a `CollectiveError` if the ranks cannot meet.
    """
    kind = choose(name, options)
    current = context.current()
    if isinstance(current, Strategy) and _serves(current, None if name is None else kind, options):
        return current
    cluster = describe_cluster(options) if kind is None else clusters.resolve()
    if kind is None:
        relaunch.start_replicas(cluster, settings.resolve(("device", "replicas_per_worker"), options))
    if kind is None and cluster.servers:
        kind = ParameterServerStrategy
    elif kind is None:
        given = settings.resolve(("tpu", "device"), options)
        if detection.address(given.get("tpu"), by_chips="device" not in given and cluster.launcher == "none"):
            kind = TPUStrategy
    elastic = settings.resolve(("min_replicas", "join"), options)
    if name is None and settings.is_elastic(elastic) and cluster.role != "evaluator":
        kind = _elastic_kind(kind, cluster, is_joiner="join" in elastic)
    if cluster.role == "evaluator" or (kind is None and cluster.world_size == 1):
        kind = OneDeviceStrategy
    elif kind is None and cluster.local_world_size is not None:
        kind = MirroredStrategy if cluster.on_one_host else MultiWorkerMirroredStrategy
    if kind is not None:
        return _make(kind, options)
    # The launcher does not say where the ranks are, so they must meet to find out.
    world = World.join(cluster, settings.resolve(("timeout",), options).get("timeout", DEFAULT_TIMEOUT))
    try:
        return _make(MultiWorkerMirroredStrategy if any(world.hosts) else MirroredStrategy, options)
    finally:
        world.leave()


def _elastic_kind(kind: type[Strategy] | None, cluster: Cluster, is_joiner: bool) -> type[Strategy] | None:
    if kind is not None and "min_replicas" not in accepted_options(kind):
        raise ValueError(
            f"min_replicas needs a mirrored strategy, but this job would use {kind.name}. Leave it out: the "
            "job then resumes from its newest checkpoint when it is restarted."
        )
    return kind or (MultiWorkerMirroredStrategy if is_joiner or cluster.world_size == 1 else None)


def _make(kind: type[Strategy], options: dict[str, Any]) -> Strategy:
    strategy = kind(
        **{option: value for option, value in options.items() if option in accepted_options(kind)}
    )
    _environments[strategy] = _environment()
    return strategy


def current_strategy() -> Strategy:
    """The current strategy. Where there is none, a one-device strategy that does not become current."""
    current = context.current()
    if isinstance(current, Strategy):
        return current
    if not _default or context.part(Setup, _default[0]).is_closed:
        _default[:] = [DefaultStrategy()]
    return _default[0]
