"""Saving and restoring 1 GB on 2 ranks, in MinIO on loopback, beside torch.distributed.checkpoint."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import fsspec

import torchdist as td
from benchmarks.checkpoints import report, save_and_restore


@contextlib.contextmanager
def minio(folder: str) -> Iterator[None]:
    """Inside, `s3://` leads to a server of its own."""
    if not shutil.which("minio"):
        sys.exit("This needs minio on the PATH, such as conda-forge's minio-server.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{(port := probe.getsockname()[1])}"
    user, password = secrets.token_hex(8), secrets.token_hex(8)
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{address}", AWS_ACCESS_KEY_ID=user, AWS_SECRET_ACCESS_KEY=password
    )
    settings = {
        "MINIO_ROOT_USER": user,
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = ["minio", "server", "--quiet", "--address", address, folder]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield
        finally:
            server.kill()


def main() -> None:
    with tempfile.TemporaryDirectory(dir=".") as scratch, minio(scratch):
        fsspec.filesystem("s3").mkdir("bench")
        report("1 GB of state on 2 ranks, in MinIO", td.launch(save_and_restore, "s3://bench")[0])
