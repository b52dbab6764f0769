"""This module runs the real dlctl command in a subprocess."""

import json
import os
import subprocess
import sys

DLCTL = [sys.executable, "-m", "dlctl"]


class Outcome:
    def __init__(self, code, stdout, stderr):
        self.code, self.stdout, self.stderr = code, stdout, stderr

    @property
    def json(self):
        return json.loads(self.stdout)

    def __repr__(self):
        return f"exit {self.code}\n{self.stdout}\n{self.stderr}"


def start(*arguments, cwd, env=None, prefix=(), output=subprocess.PIPE):
    return subprocess.Popen(
        [*prefix, *DLCTL, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        text=True,
    )


def finish(process, seconds=200):
    try:
        stdout, stderr = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return Outcome(process.returncode, stdout, stderr)


def dlctl(*arguments, **options):
    return finish(start(*arguments, **options))


def events_of(run_dir, type=None):
    path = run_dir / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if type in (None, event["type"])]
