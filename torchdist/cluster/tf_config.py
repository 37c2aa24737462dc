"""TF_CONFIG, as Kubeflow's TFJob and Vertex AI write it. The chief is rank 0, and trains."""

import collections
import json
import re
from collections.abc import Mapping
from typing import Any

from torchdist.cluster.description import Cluster, is_loopback
from torchdist.cluster.variables import MAX_RANKS, Variables, split_address

REPLICA = "_TORCHDIST_REPLICA"  # set for the processes that a task starts

_JOBS = {
    "chief": "chief", "master": "chief", "workerpool0": "chief",
    "worker": "worker", "workerpool1": "worker",
    "ps": "ps", "workerpool2": "ps",
    "evaluator": "evaluator", "workerpool3": "evaluator",
}  # fmt: skip
_TASK_KEYS = {"type", "trial", "cloud"}  # besides the index, which some writers leave out when it is 0
_FORM = '{"cluster": {"worker": ["host:port", ...]}, "task": {"type": "worker", "index": 0}}'


def _fault(what: str) -> ValueError:
    return ValueError(f"TF_CONFIG {what}. It should read {_FORM}.")


def _job(name: Any) -> str:
    if not isinstance(name, str) or name.strip().lower() not in _JOBS:
        raise _fault(f"has the unknown job {name!r:.40}; the jobs are chief, worker, ps and evaluator")
    return _JOBS[name.strip().lower()]


def parse_address(text: Any) -> tuple[str, int]:
    host, port = (isinstance(text, str) and split_address(text.strip())) or ("", None)
    if port is None:
        raise _fault(f"has the address {text!r:.60}, which is not host:port")
    return host, port


def _machine(text: Any) -> str:
    host = parse_address(text)[0]
    return "localhost" if is_loopback(host) else host


def _tasks(cluster: Any) -> dict[str, list[Any]]:
    if not isinstance(cluster, dict):
        raise _fault("has a cluster that is not an object")
    jobs: dict[str, list[Any]] = {"chief": [], "worker": [], "ps": [], "evaluator": []}
    for name, tasks in cluster.items():
        if not isinstance(tasks, list | dict) or len(tasks) > MAX_RANKS:
            raise _fault(f"must list at most {MAX_RANKS} addresses for {name!r:.40}")
        if isinstance(tasks, dict):
            if any(str(index) not in tasks for index in range(len(tasks))):
                raise _fault(f"must number the tasks of {name!r:.40} from 0, without gaps")
            tasks = [tasks[str(index)] for index in range(len(tasks))]
        jobs[_job(name)] += tasks
    if len(jobs["chief"]) > 1:
        raise _fault("has more than one chief")
    return jobs


def _tidy(config: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in config.items()}


def _check_alone(config: dict[str, Any], task: dict[str, Any]) -> None:
    """With no cluster this process would train alone, which a slip must not lead to."""
    for key, value in config.items():
        lists_jobs = isinstance(value, dict) and any(isinstance(_tidy(value).get(job), list) for job in _JOBS)
        if key in _JOBS or lists_jobs:
            raise _fault(f'has {key!r:.40} but no "cluster"')
    if str(task.get("index", 0)) != "0" or task.get("type") == "ps":
        raise _fault(f'has the task {json.dumps(task):.100} but no "cluster"')


def resolve(environ: Mapping[str, str]) -> Cluster | None:
    try:
        config = json.loads(environ.get("TF_CONFIG", "").strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise _fault(f"is not valid JSON ({error}): {environ['TF_CONFIG'].strip():.200}") from None
    if not isinstance(config, dict):
        raise _fault("is not a JSON object")
    config = _tidy(config)
    if "sparsecluster" in config:
        raise _fault("has a sparseCluster, which leaves out the other workers; turn enableDynamicWorker off")
    task = _tidy(config["task"]) if isinstance(config.get("task"), dict) else None
    if not config.get("cluster"):
        _check_alone(config, task or {})
        return None
    jobs = _tasks(config["cluster"])
    if task is None or "type" not in task:
        raise _fault(
            f"has no task with a type among {sorted(task or config)!s:.200}, so this process cannot tell "
            "which one it is"
        )
    job, index = _job(task["type"]), str(task.get("index", 0)).strip()
    count = MAX_RANKS if job == "evaluator" else len(jobs[job])
    if "index" not in task and count > 1 and (strays := sorted(task.keys() - _TASK_KEYS)):
        raise _fault(f"has a task with {strays[0]!r:.40} but no index")
    if not re.fullmatch("[0-9]{1,9}", index) or int(index) >= count:
        raise _fault(f"has the task index {index:.20}, but {len(jobs[job])} {job} tasks")
    if not (trainers := jobs["chief"] + jobs["worker"]):
        raise _fault("has neither a chief nor a worker")
    host, port = parse_address(trainers[0])
    for address, users in collections.Counter(map(parse_address, jobs["ps"])).items():
        if users > 1:
            raise _fault("lists the server {}:{} twice".format(*address))
    replica, replicas = 0, 1
    if environ.get(REPLICA) and job in ("chief", "worker"):
        variables = Variables(environ, f"Leave {REPLICA} to torchdist.")
        replicas = variables.integer("LOCAL_WORLD_SIZE", 1, MAX_RANKS) or 1
        replica = variables.integer("LOCAL_RANK", 0, replicas - 1) or 0
    return Cluster(
        launcher="tf_config",
        rank=(int(index) + (len(jobs["chief"]) if job == "worker" else 0)) * replicas + replica,
        world_size=len(trainers) * replicas,
        local_rank=replica,
        local_world_size=replicas if len(trainers) == 1 or replicas > 1 else None,
        host=host,
        port=port,
        role="worker" if job == "chief" else job,
        servers=tuple(jobs["ps"]),
        spans_hosts=any(_machine(task) != _machine(trainers[0]) for task in (*jobs["ps"], *trainers)),
        reason=f"TF_CONFIG makes this {job} {index}",
    )
