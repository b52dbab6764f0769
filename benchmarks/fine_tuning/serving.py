"""Streamed generation through `dlctl serve`, beside the same engine with nothing in front of it."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from benchmarks.figures import Targets, in_turns, print_table, ratio
from tests.support import command, wait_until
from tests.support.serving import serve
from tests.support.sshd import free_port

REPEATS, CLIENTS, TOKENS, THREADS = 7, 8, 24, 1
PROMPT = "Write a long story about a traveller who sails up a river."


def tokens_per_second(address, model):
    client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0)

    def ask(number):
        *_, last = client.completions.create(
            model=model,
            prompt=f"{number}. {PROMPT} Once upon a time,",
            max_tokens=TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        return last.usage.completion_tokens

    began = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(ask, range(CLIENTS))) / (time.monotonic() - began)


@contextlib.contextmanager
def bare_engine(folder):
    """Start `transformers serve` with the cache and the threads that dlctl gives it."""
    port = free_port()
    flags = [f"--port={port}", "--host=127.0.0.1", "--device=cpu", "--continuous-batching"]
    flags += ["--cb-block-size=256", "--cb-num-blocks=65", "--cb-max-batch-tokens=2048"]
    process = subprocess.Popen(
        [Path(sys.executable).with_name("transformers"), "serve", folder, *flags],
        env=os.environ | {"OMP_NUM_THREADS": str(THREADS)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )

    def answers():
        with contextlib.suppress(openai.APIConnectionError):
            return tokens_per_second(f"127.0.0.1:{port}", str(folder))

    try:
        wait_until(answers, 300)
        yield f"127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait()


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        project, merged = Path(folder), Path(folder, "merged")
        for words in (
            ["init", "--template=chat"],
            ["train", "run.yaml", "--run-dir=out", "--set=training.steps=1", "--set=name=chat"],
            ["export", "out", merged, "--merge"],
        ):
            assert (outcome := command.dlctl(*words, cwd=project)).code == 0, outcome
        flags = ["--port=0", f"--batch-limit={CLIENTS}", f"--threads={THREADS}"]
        with serve(project / "out", *flags) as server, bare_engine(merged) as address:
            tokens_per_second(server.address, "chat")
            contenders = {
                "dlctl serve": lambda: tokens_per_second(server.address, "chat"),
                "transformers serve": lambda: tokens_per_second(address, str(merged)),
            }
            results = in_turns(contenders, REPEATS)
    print_table("Tokens a second", results, against="transformers serve", form=".1f")
    targets.at_least("the engine's throughput that is kept", ratio(results, *contenders), 0.95)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
