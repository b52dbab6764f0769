import os
import sys

import torchrunx
from ddp import train

launcher = torchrunx.Launcher(
    hostnames=sys.argv[1:],
    workers_per_host=1,
    backend="gloo",
    ssh_config_file=os.path.expanduser("~/.ssh/config"),
    extra_env_vars={"STEPS": os.environ["STEPS"], "GLOO_SOCKET_IFNAME": "eth0"},
)
launcher.run(train)
