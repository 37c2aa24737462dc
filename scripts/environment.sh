# Sourced by the other scripts: goes to the project's root, and defines how to get each environment.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

SMALL_PACKAGES="cloudpickle pyzmq safetensors xxhash rich pytest pytest-timeout pytest-xdist"

find_python() {
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11 python3.10}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "Python 3.10 or later was not found. Install it, or name it in PYTHON." >&2
    return 1
}

# make_environment DIRECTORY PIP_ARGUMENTS...
make_environment() {
    local directory=$1 stamp python
    shift
    stamp="$PWD $* $(cksum < pyproject.toml)"
    [ "$(cat "$directory/stamp" 2>/dev/null)" = "$stamp" ] && return
    echo "Setting up $directory (a few minutes, the first time)" >&2
    python=$(find_python)
    if ! "$python" -m venv "$directory"; then
        echo "$python cannot make a virtual environment. On Debian and Ubuntu, install python3-venv." >&2
        return 1
    fi
    "$directory/bin/python" -m pip install --quiet "$@"
    echo "$stamp" > "$directory/stamp"
}

# The oldest torch that is supported, with torch_xla.
oldest_python() {
    make_environment .venv-xla torch==2.9.0 torch_xla==2.9.0 --editable '.[test]'
    .venv-xla/bin/python "$@"
}

# The same, on four XLA devices of the CPU. Without the last variable torch_xla asks a cloud's metadata server.
xla_python() {
    PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 TPU_SKIP_MDS_QUERY=1 oldest_python "$@"
}

# The newest torch, with CUDA: on this machine's GPUs, or else on host memory that stands in for some.
cuda_python() {
    make_environment .venv-cuda torch==2.14.1 --editable '.[examples,test]'
    .venv-cuda/bin/python -m tests.gpu.standin "$@"
}

# The Python and torch that a machine with a GPU has already. It needs no network: see scripts/wheels.
gpu_python() {
    local python missing site=$PWD/.wheels/site
    if [ -z "${HOST_GPU_COUNT:-}" ] && ! nvidia-smi -L > /dev/null 2>&1; then
        echo "nvidia-smi finds no GPU here. scripts/test --stand-in needs none." >&2
        return 1
    fi
    python=$(find_python)
    local -x PYTHONPATH=$PWD:$site${PYTHONPATH:+:$PYTHONPATH}
    if ! "$python" -c 'import sys, torch; sys.exit(not torch.backends.cuda.is_built())'; then
        echo "$python has no torch with CUDA. Name one that has in PYTHON." >&2
        return 1
    fi
    missing=$("$python" - $SMALL_PACKAGES numba <<'END'
import importlib.metadata, sys
print(*(name for name in sys.argv[1:] if not list(importlib.metadata.distributions(name=name))))
END
    )
    if [ -n "$missing" ] && ! "$python" -m pip install --quiet --no-index --find-links .wheels --target "$site" $missing; then
        echo "$python lacks $missing. Where there is a network, run this, and bring .wheels along:" >&2
        echo "  scripts/wheels $("$python" -c 'import sys; print(*sys.version_info[:2], sep=".")') $missing" >&2
        return 1
    fi
    "$python" -m tests.gpu.standin "$@"
}

# The core environment, .venv.
make_core() {
    make_environment .venv torch==2.13.0 --editable '.[dev]'
}
