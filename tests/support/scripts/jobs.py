"""This script reads its job and task from TF_CONFIG, as TensorFlow scripts do."""

import torch

import dlctl

with dlctl.Server.from_env() as server:
    count = torch.ones(1)
    torch.distributed.all_reduce(count, group=server.process_group())
    print(server.server_def.task, "is one of", int(count), "at", server.target)
    if server.server_def.job_name == "ps":
        server.join()
