"""Two Ray nodes on loopback, to try --ray on one machine. Prints the address, and runs until Enter."""

import os
import socket
import sys
import tempfile
from pathlib import Path

# Even with statistics off, a head reports once that they are off. That goes to this socket, and no further.
with tempfile.TemporaryDirectory() as home, socket.create_server(("127.0.0.1", 0)) as sink:
    # Without this file in its home, a head probes cloud metadata addresses.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {
        "HOME": home,
        "RAY_TMPDIR": home,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.getsockname()[1]}",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "no_proxy": "127.0.0.1",
    }
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False, dashboard_agent_listen_port=0)
        print(cluster.address, flush=True)
        sys.stdin.readline()
    finally:
        cluster.shutdown()
