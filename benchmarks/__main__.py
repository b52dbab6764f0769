"""This runs every benchmark, or those whose names start with an argument. Most need root."""

import compileall
import subprocess
import sys
import time

NAMES = [
    *(
        "launching.first_step",
        "launching.warm_start",
        "launching.footprint",
        "launching.scaling",
        "launching.spec_limits",
        "launching.supervisor",
        "launching.output",
    ),
    *("strategies.step_time", "strategies.slow_links", "strategies.four_workers"),
    *("strategies.streaming", "strategies.plan"),
    *("faults.recovery", "faults.failover", "faults.checkpoint_cost", "faults.chaos"),
    *("sharing.queue", "sharing.sweep", "sharing.listing"),
    *("memory.accuracy", "memory.split", "memory.process", "memory.planner"),
    *("memory.published", "memory.scale"),
    *("sharding.training", "sharding.memory", "sharding.published"),
    *("fine_tuning.training", "fine_tuning.memory", "fine_tuning.serving"),
    *("scripts.hangs", "scripts.overhead", "scripts.memory"),
    *("serving.throughput", "serving.two_workers", "serving.http_processes"),
    *("serving.endurance", "serving.large_requests"),
]


def main():
    chosen = [name for name in NAMES if name.startswith(tuple(sys.argv[1:] or [""]))]
    if not chosen:
        return f"no benchmark starts with that; there are {', '.join(NAMES)}"
    compileall.compile_dir("dlctl", quiet=1)  # as pip has done for the peers
    outcomes = {}
    for name in chosen:
        print(f"\n== {name}", flush=True)
        began = time.monotonic()
        code = subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])
        outcomes[name] = code, time.monotonic() - began
    print()
    for name, (code, seconds) in outcomes.items():
        print(f"{name:28}{'MISSED A TARGET, OR FAILED' if code else 'met':28}{seconds:5.0f} s")
    return any(code for code, _ in outcomes.values())


sys.exit(main())
