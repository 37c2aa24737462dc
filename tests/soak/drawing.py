"""Draws what a soak runs: combinations of features, and the faults that each launch meets."""

from typing import NamedTuple

from tests.soak.loop import POINTS

STRATEGIES = {
    "one_device": {"name": "one_device"},
    "mirrored": {"name": "multi_worker_mirrored"},
    "gloo": {"name": "multi_worker_mirrored", "transport": "gloo"},
    "servers": {"name": "parameter_server"},
    "asynchronous": {"name": "parameter_server", "consistency": "async"},
}
SILENCE_LIMIT = 8  # seconds; a shorter one would be passed by a rank that only waits for a core

# The job must go on through these. With min_replicas it goes on through some of the others too.
HARMLESS = ("pause", "stall", "short outage", "failed requests", "join")


class Setting(NamedTuple):
    """What stays the same in all the launches of one run."""

    device: str
    features: list
    has_hosts: bool
    storage: str  # "disk", "small disk" or "bucket"


class Launch(NamedTuple):
    options: dict
    features: list
    ranks: int
    servers: int
    faults: list


def draw_setting(draw, device, is_root, has_bucket):
    features = [each for each in ("tables", "growing") if draw.random() < 0.5]
    features += draw.choice([[], [], [], ["bf16"], ["fp16"]])
    storage = draw.choice(["small disk" if is_root else "disk"] * 3 + ["bucket"] * has_bucket)
    # Neither the S3 server nor the stand-in's NCCL reaches into a namespace.
    has_hosts = is_root and storage != "bucket" and device == "cpu" and draw.random() < 0.5
    return Setting(device, features, has_hosts, storage)


def draw_launch(draw, setting, is_last):
    """Each launch has its own strategy and layout, so each restores what another has saved."""
    names = ["mirrored", "mirrored", "gloo", "servers"] + ["one_device", "asynchronous"] * (
        not setting.has_hosts
    )
    name = draw.choice(names)
    options, ranks = dict(STRATEGIES[name]), draw.choice([2, 2, 3, 4])
    chances = {"shard_update": 0.4, "run": 0.4, "compile": 0.1, "shard_weights": 0.35}
    if options["name"] == "parameter_server":
        options["num_ps"], ranks, chances["shard_weights"] = draw.choice([1, 2]), min(ranks, 3), 0
    features = setting.features + [each for each, chance in chances.items() if draw.random() < chance]
    if name == "one_device":
        ranks = 1
    elif name == "asynchronous":  # one worker, since several have no one right answer
        options["replicas_per_worker"] = ranks
    elif name != "servers" and ranks % 2 == 0 and draw.random() < 0.3:
        options["tensor_parallel"], features = 2, [*features, "tensor_parallel"]
    elif draw.random() < 0.4:
        options["min_replicas"] = 1
    faults = _draw_faults(draw, setting, options, ranks, is_last)
    is_silent = any(each["kind"] in ("freeze", "outage", "kill a server") for each in faults)
    options["timeout"] = 3 * SILENCE_LIMIT if is_silent else 120
    return Launch(options, features, ranks, options.get("num_ps", 0), faults)


def _draw_faults(draw, setting, options, ranks, is_last):
    """Up to four, of which only the last can end the job."""
    is_elastic, alive, faults = "min_replicas" in options, list(range(ranks)), []
    harmless = ["pause", "short outage" if setting.has_hosts else "stall"]
    harmless += ["failed requests"] * (setting.storage == "bucket")
    fatal = ["kill", "kill", "signal", "exception", "out of memory", "out of memory"] + ["freeze"] * (
        ranks > 1
    )
    fatal += {"small disk": ["full disk"], "bucket": ["denied"] * 2}.get(setting.storage, [])
    fatal += ["outage"] * setting.has_hosts + ["kill a server"] * ("num_ps" in options)
    count = draw.randint(2, 4)
    for number, step in enumerate(sorted(draw.sample(range(1, 14, 2), count))):
        kinds = harmless + ["kill", "kill", "signal", "join"] * (is_elastic and len(alive) > 1)
        kind, victim = (
            draw.choice(fatal if number == count - 1 and not is_last else kinds),
            draw.choice(alive),
        )
        if kind in ("kill", "signal"):
            alive.remove(victim)
        place = {"victim": str(victim), "step": step, "point": draw.choice(POINTS)}
        faults.append({"number": number, "kind": kind, "chance": draw.random(), **place})
    return faults
