import argparse
import importlib

SUITES = (
    "data_parallel",
    "checks",
    "sharded_weights",
    "collectives",
    "scale",
    "namespaces",
    "embeddings",
    "growing_tables",
    "checkpoints",
    "buckets",
    "elastic",
    "parameter_server",
    "tpu",
    "memory",
    "gpu",
    "whole_job",
)

parser = argparse.ArgumentParser(prog="scripts/bench", description="Time torchdist beside its peers.")
parser.add_argument("suites", nargs="+", metavar="suite", help=f"any of {', '.join(SUITES)}")
chosen = parser.parse_args().suites
if unknown := set(chosen) - set(SUITES):
    parser.error(f"unknown suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
for suite in chosen:
    importlib.import_module(f"benchmarks.{suite}").main()
