"""Runs jobs under a real SLURM and real mpiruns, all on this host, and checks what each rank took itself for.

SLURM needs root, and Debian's slurmctld, slurmd, slurm-client and munge. It gets a cluster of its own, with
two nodes. Name each mpirun to try, such as conda-forge's from openmpi and mpich, with --mpirun.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import torchdist as td

TASK = shlex.join([sys.executable, str(Path(__file__).absolute()), "--task"])
EXPORTS = """
export MASTER_ADDR=localhost MASTER_PORT={port} WORLD_SIZE=$SLURM_NTASKS RANK=$SLURM_PROCID
"""
CONFIGURATION = """
ClusterName=torchdist
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


def task(waits: bool) -> None:
    """One rank: the chief reports everyone's place. If it `waits`, it trains until it is signalled."""
    strategy = td.get_strategy(device="cpu", timeout=60)
    ranks = strategy.gather(torch.tensor([strategy.rank])).tolist()
    strategy.print(
        "REPORT", json.dumps([strategy.cluster.launcher, ranks, strategy.cluster.port]), flush=True
    )
    with (
        td.Checkpointer("run", log={}).watch(["SIGTERM", "SIGUSR1"])
        if waits
        else contextlib.nullcontext() as saver
    ):
        while saver is not None:
            saver.step()
            Path("training").touch()
            time.sleep(0.05)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: waited in vain for {what}")
        time.sleep(0.1)


def start(command: str) -> subprocess.Popen[str]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(["bash", "-c", command], text=True, **pipes)


def expect(title: str, job: subprocess.Popen[str], launcher: str, ranks: int, code: int = 0) -> int:
    """Returns the port at which they met."""
    output = job.communicate(timeout=180)[0]
    reports = [json.loads(line.partition("REPORT")[2]) for line in output.splitlines() if "REPORT [" in line]
    if [each[:2] for each in reports] != [[launcher, list(range(ranks))]] or job.returncode != code:
        sys.exit(f"FAILED: {title}: exit code {job.returncode}\n{output}")
    print(f"ok: {title}", flush=True)
    port: int = reports[0][2]
    return port


def preempt(
    title: str, command: str, signal: Callable[[subprocess.Popen[str]], object], launcher: str
) -> None:
    shutil.rmtree("run", ignore_errors=True)
    Path("training").unlink(missing_ok=True)
    job = start(command)
    wait_for(lambda: Path("training").exists() or job.poll() is not None, title)
    signal(job)
    expect(title, job, launcher, 2, code=75)
    if not list(Path().glob("run/*/manifest.json")):
        sys.exit(f"FAILED: {title}: nothing was saved")


@contextlib.contextmanager
def slurm(folder: Path) -> Iterator[None]:
    text = CONFIGURATION.format(
        folder=folder, host=socket.gethostname(), ports=[free_port() for _ in range(3)]
    )
    (folder / "slurm.conf").write_text(text)
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with contextlib.ExitStack() as stack, (folder / "daemons.log").open("w") as log:
        for command in (
            ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files],
            ["slurmctld", "-D"],
            *(["slurmd", "-D", "-N", node] for node in ("one", "two")),
        ):
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            wait_for((folder / "munge.socket").exists, "munged")
        wait_for(lambda: subprocess.getoutput("sinfo -h -o '%T %D'") == "idle 2", "SLURM's nodes")
        yield


def sbatch(flags: str, script: str) -> str:
    Path("job.sh").write_text(f"#!/bin/bash\n{script}\n")
    return f"sbatch --wait -o job.log {flags} job.sh; code=$?; cat job.log; exit $code"


def try_slurm() -> None:
    local = "MASTER_ADDR=localhost"  # the nodes' names are SLURM's own
    expect("srun on one node", start(f"{local} srun -n 2 -N 1 {TASK}"), "slurm", 2)
    expect("srun on two nodes, with PMI", start(f"{local} srun -n 3 -N 2 --mpi=pmi2 {TASK}"), "slurm", 3)
    exports = EXPORTS.format(port=free_port())
    expect(
        "sbatch that exports RANK and WORLD_SIZE",
        start(sbatch("-n 2 -N 2", f"{exports}srun {TASK}")),
        "slurm",
        2,
    )
    expect("sbatch without srun", start(sbatch("-n 2", TASK)), "none", 1)
    flags = f"--nnodes=2 --node-rank=$SLURM_NODEID --master-port={free_port()} --no-python"
    torchrun = shlex.quote(f"{sys.executable} -m torch.distributed.run {flags} {TASK}")
    expect("torchrun under srun", start(f"srun -N 2 -n 2 bash -c {torchrun}"), "torchrun", 2)
    typed = f"(sleep 3; echo {shlex.quote(TASK + '; exit')}; sleep 20)"
    expect(
        "python in the shell of srun --pty",
        start(f"{typed} | script -qec 'srun -n 2 --pty bash' /dev/null"),
        "none",
        1,
    )
    direct = shlex.quote(f"srun -n 2 --pty {TASK}")
    expect("srun --pty python", start(f"sleep 20 | {local} script -qec {direct} /dev/null"), "slurm", 2)
    preempt(
        "scancel --signal=USR1 saves, and sbatch ends with 75",
        sbatch("-n 2 -N 2 -J preempted", f"{local} srun {TASK} --waits"),
        lambda _: subprocess.run(["scancel", "--signal=USR1", "--name=preempted"], check=True),
        "slurm",
    )


def try_mpirun(program: str) -> None:
    version = subprocess.getoutput(shlex.join([program, "--version"]))
    is_open_mpi = "Open MPI" in version or "OpenRTE" in version
    name = " ".join(version.split()[:4] if is_open_mpi else ["MPICH", version.split()[4]])
    flags = "--allow-run-as-root --oversubscribe" if is_open_mpi else ""
    mpirun = f"exec {shlex.quote(program)} {flags} -n 2"
    jobs = [start(f"{mpirun} {TASK}"), start(f"{mpirun} sh -c {shlex.quote(TASK + '; true')}")]
    if len({expect(f"{name}, one of two jobs at once", job, "mpi", 2) for job in jobs}) != 2:
        sys.exit(f"FAILED: {name}: both jobs had one port")
    number = "USR1" if is_open_mpi else "TERM"
    preempt(
        f"{name} passes SIG{number} on, and ends with 75",
        f"{mpirun} {TASK} --waits",
        lambda job: subprocess.run(["kill", f"-{number}", str(job.pid)], check=True),
        "mpi",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("--mpirun", action="append", default=[], metavar="PROGRAM")
    parser.add_argument("--task", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--waits", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.task:
        return task(args.waits)
    if not (args.slurm or args.mpirun):
        parser.error("choose --slurm, --mpirun PROGRAM, or both")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for program in args.mpirun:
            try_mpirun(program)
        if args.slurm:
            with slurm(Path(folder)):
                try_slurm()


if __name__ == "__main__":
    main()
