"""Puts seeded faults into jobs with every mix of features, and checks each error and each final answer."""

import argparse
import collections
import itertools
import os
import shutil
import sys
import tempfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.checkpoint import buckets
from tests.soak.trial import Trial


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="repeat just those runs")
    parser.add_argument(
        "--parallel", type=int, default=3 * (os.cpu_count() or 1), help="runs, which mostly wait"
    )
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    server = buckets.Server() if device == "cpu" else None
    seeds, lock = iter(args.only or itertools.count(args.seed)), threading.Lock()
    counts, failed = collections.Counter[tuple[str, bool]](), []

    def work(_: int) -> None:
        while counts.total() < args.faults and len(failed) < 10 and (seed := next(seeds, None)) is not None:
            folder = Path(tempfile.mkdtemp(prefix=f"soak-{seed}-"))
            trial = Trial(folder, seed, device, os.geteuid() == 0, server)
            try:
                found = trial.run()
            except Exception:
                failed.append(seed)
                (folder / "failure").write_text(f"{trial.setting}\n{traceback.format_exc()}")
                print(f"Seed {seed} FAILED: see {folder / 'failure'}", flush=True)
                continue
            shutil.rmtree(folder)
            with lock:
                counts.update(found)
                print(f"Seed {seed}, {trial.setting}: {counts.total()} faults so far", flush=True)

    with ThreadPoolExecutor(args.parallel) as pool:
        list(pool.map(work, range(args.parallel)))
    for kind in sorted({kind for kind, _ in counts}):
        print(f"{kind}: {counts[kind, True]} trained through, {counts[kind, False]} named and resumed")
    print(f"{counts.total()} faults on {device} ended at the plain weights. Failed seeds: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
