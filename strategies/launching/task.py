"""A TF_CONFIG task with several replicas, once it has become their launcher: `task REPLICAS PROGRAM...`."""

import math
import os
import sys

from torchdist.cluster import tf_config
from torchdist.strategies.launching.supervisor import Supervisor

if __name__ == "__main__":
    # The cluster has its own token, and its own time from SIGTERM to SIGKILL.
    variables = {"TF_CONFIG": os.environ["TF_CONFIG"], tf_config.REPLICA: "1"}
    sys.exit(
        Supervisor(sys.argv[2:], int(sys.argv[1]), 0, 0, math.inf, tags=False, variables=variables).run()
    )
