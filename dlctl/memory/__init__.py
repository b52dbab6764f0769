"""This package predicts how much memory a run needs, and checks that it fits before it starts.

The modules at this level run in the launcher and import no torch. precheck.py is the check that
`train` and `serve` make, and launch/memory_report.py is `memory-report`. Both send an
`EstimateRequest` through client.py to a tracing process, and compare the `Estimate` with each
task's budget in report.py.

The sub-packages run in the tracing process. Each imports only from those below it:

- script/ runs a user's own script as its rank 0, and traces its first steps.
- analysis/ answers a request: the breakdown, the largest batch, and settings that would fit.
- planner/ chooses the layers to recompute or offload for `cache.default: auto`.
- trace/ runs a training step on tensors that take no memory, and records every allocation.
- cuda/ makes a trace on a CPU behave as it would on a GPU.
- ops/ intercepts torch's operators, and finds each one's result shapes, workspace and FLOPs.
"""
