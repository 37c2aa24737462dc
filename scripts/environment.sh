# Sourced by the other scripts: goes to the project's root and makes .venv, unless it is up to date.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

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

# The newest torch, with its CUDA allocator: on a GPU, or else on host memory that stands in for one.
cuda_python() {
    make_environment .venv-cuda torch==2.14.1 --editable '.[test]'
    .venv-cuda/bin/python -m tests.memory.device "$@"
}

make_environment .venv torch==2.13.0 --editable '.[dev]'
