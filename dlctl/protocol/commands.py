"""The commands that an agent sends to a running task, each as one line of text.

The supervisor asks for them through the agent. The agent also sends them itself when it has no
supervisor. The words are frozen, because a newer launcher sends them to tasks of older releases.
"""

from __future__ import annotations

from typing import Literal

TaskCommand = Literal["pause", "halt", "save", "interrupt"]
"""What a task is asked to do.

- `pause`: all workers stop at the same step, save a checkpoint together, and exit.
- `halt`: each task saves its last committed step without waiting for its peers, and exits. A
  script gets SIGTERM.
- `save`: each task saves its last committed step, and keeps running.
- `interrupt`: like `halt`, but a script gets SIGINT. Only scripts are sent this.
"""
