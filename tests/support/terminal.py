"""This module runs a command in a real 80 × 24 terminal."""

import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pyte

_TAKE_TERMINAL = "import os, sys; open(os.ttyname(0)).close(); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, arguments, cwd, env):
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
        env = {name: value for name, value in env.items() if name not in ("COLUMNS", "LINES")}
        self._process = subprocess.Popen(
            [sys.executable, "-c", _TAKE_TERMINAL, *arguments],
            cwd=cwd,
            env=env | {"TERM": "xterm"},
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
        )
        os.close(theirs)
        self.written = ""
        self._screen = pyte.Screen(80, 24)
        self._stream = pyte.ByteStream(self._screen)

    @property
    def screen(self):
        return "\n".join(self._screen.display)

    def screens(self):
        """Yield the screen's text each time that the command writes to it."""
        with suppress(OSError):
            while data := os.read(self._ours, 1 << 16):
                self.written += data.decode(errors="replace")
                self._stream.feed(data)
                yield self.screen

    def answer(self, question, text):
        seen = len(self.written)
        assert any(question in self.written[seen:] for _ in self.screens()), self.screen
        os.write(self._ours, f"{text}\n".encode())

    def finish(self):
        for _ in self.screens():
            pass
        os.close(self._ours)
        return self._process.wait()
