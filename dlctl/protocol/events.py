"""Tells an error that is likely only the effect of another task's failure."""

import re

PEER_LOSS_PATTERN = re.compile(
    r"gloo/transport|Connection (reset|closed) by peer|NCCL error|Gloo connect"
)
