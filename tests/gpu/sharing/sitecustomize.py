"""With this folder on PYTHONPATH, ranks that ask for a GPU each all get the first, and NCCL takes them.

NCCL refuses two ranks on one GPU only within a host, and takes a process's NCCL_HOSTID for its host. So each
process is given its own, and NCCL's kernels send over loopback sockets as they would between hosts.
"""

import importlib.machinery
import os
import sys


def share_the_gpu(devices):
    """Changes the module that gives each rank its device."""
    choose, torch = devices.choose, devices.torch

    def choose_the_first(asked, local_rank, local_size, alone):
        os.putenv("NCCL_HOSTID", str(os.getpid()))
        device = asked or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return choose(torch.device("cuda", 0) if device.type == "cuda" else device, 0, 1, alone)

    devices.choose = choose_the_first
    devices.check_enough_gpus = devices.refuse_shared_gpus = lambda *args, **kwargs: None


class Loader(importlib.machinery.SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name != "torchdist.strategies.common.devices":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        super().exec_module(module)
        share_the_gpu(module)


os.environ.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo", NCCL_RAS_ENABLE="0", RANKS_SHARE_THE_GPU="1")
sys.meta_path.insert(0, Loader)
