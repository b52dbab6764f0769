"""This measures the time and memory of `dlctl memory-report` for a 70B Llama, with no cache."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = """
from transformers import LlamaConfig, LlamaForCausalLM

def build():
    return LlamaForCausalLM(LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80,
        num_attention_heads=64, num_key_value_heads=8, vocab_size=128256))
"""
RUN_FILE = """
model: model.py:build
example: {input_ids: {shape: [4096], dtype: int64}, labels: {shape: [4096], dtype: int64}}
training: {batch_size: 1}
"""
OPTIONS = [
    [],
    ["--budget", "4TiB"],
    ["--device", "cuda", "--budget", "4TiB", "--set", "training.precision=bf16"],
]


def main():
    held = True
    for options in [sys.argv[1:]] if sys.argv[1:] else OPTIONS:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.py").write_text(MODEL)
            Path(folder, "run.yaml").write_text(RUN_FILE)
            command = [
                sys.executable,
                "-m",
                "dlctl",
                "memory-report",
                "run.yaml",
                "--json",
                *options,
            ]
            environment = {**os.environ, "XDG_CACHE_HOME": folder}
            before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
            seconds, used = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        assert done.returncode in (0, 3), done.stderr.decode()
        report = json.loads(done.stdout)
        busy = used.ru_utime + used.ru_stime - before.ru_utime - before.ru_stime
        resident = used.ru_maxrss / 1024
        held &= seconds <= 45 and resident <= 600
        print(
            f"{' '.join(options) or 'no options'}: {report['parameters'] / 1e9:.1f}B parameters, "
            f"peak {report['peak_bytes'] / 2**30:,.0f} GiB, "
            f"largest batch {report['max_batch_size']}; "
            f"{seconds:.1f} s ({busy:.1f} s of CPU), {resident:.0f} MiB",
            flush=True,
        )
    print("Within 45 s and 600 MiB:", "yes" if held else "NO")
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
