"""This measures memory, throughput and the delay of Ctrl-C while a script prints 200 MB."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.figures import Targets
from tests.support.lab import Lab

SCRIPT = """
import sys
megabytes, line = int(sys.argv[1]), "x" * 99 + ("\\n" if sys.argv[2] == "lines" else "x")
for _ in range(megabytes * 100):
    sys.stdout.write(line * 100)
"""


def read_to_end(lab, process):
    """Returns the peak resident megabytes of the command and of the agent, and the seconds."""
    began, peaks = time.monotonic(), {"launcher": 0.0, "agent": 0.0}

    def sample():
        while process.poll() is None:
            for each in lab.processes():
                with contextlib.suppress(psutil.Error):
                    is_agent = "DLCTL_FIRST_STAGE" in "".join(each.cmdline())
                    if is_agent or each.pid == process.pid:
                        name = "agent" if is_agent else "launcher"
                        peaks[name] = max(peaks[name], high_water_megabytes(each.pid))
            time.sleep(0.05)

    sampler = threading.Thread(target=sample)
    sampler.start()
    while os.read(process.stdout.fileno(), 1 << 20):
        pass
    sampler.join()
    assert process.wait() == 0, process.stderr.read()
    return peaks, time.monotonic() - began


def high_water_megabytes(pid):
    with contextlib.suppress(OSError, IndexError):
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return 0.0


def seconds_to_answer_ctrl_c(process):
    """Returns the seconds until it says that it is stopping, and until it has ended."""
    output, read, seen = process.stdout.fileno(), 0, b""
    while read < 20e6:
        data = os.read(output, 1 << 20)
        assert data, process.stderr.read()
        read += len(data)
    process.send_signal(signal.SIGINT)
    sent, answered = time.monotonic(), None
    while data := os.read(output, 1 << 20):
        seen = seen[-100:] + data
        if answered is None and b"sending SIGTERM" in seen:
            answered = time.monotonic() - sent
    assert process.wait() == 130
    return answered, time.monotonic() - sent


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as scratch, Lab(Path(scratch), ["h1"]) as lab:
        (project := Path(scratch, "project")).mkdir()
        (project / "flood.py").write_text(SCRIPT)

        def train(megabytes, shape):
            flags = ["--hosts=h1", f"--run-dir=../{shape}-{megabytes}"]
            return lab.start("train", "flood.py", *flags, "--", megabytes, shape, cwd=project)

        quiet, _ = read_to_end(lab, train(1, "lines"))
        print(f"1 MB: launcher {quiet['launcher']:.0f} MB, agent {quiet['agent']:.0f} MB")
        for shape in ("lines", "one-line"):
            peaks, seconds = read_to_end(lab, train(200, shape))
            logs, logs_seconds = read_to_end(lab, lab.start("logs", f"{shape}-200", cwd=scratch))
            answered, ended = seconds_to_answer_ctrl_c(train(100_000, shape))
            print(
                f"200 MB as {shape}: launcher {peaks['launcher']:.0f} MB, agent "
                f"{peaks['agent']:.0f} MB, {seconds:.1f} s; logs {logs['launcher']:.0f} MB, "
                f"{logs_seconds:.1f} s; Ctrl-C ends the run in {ended:.2f} s"
            )
            for name, peak in peaks.items():
                targets.at_most(f"MB that the {name} grows by", peak - quiet[name], 20)
            targets.at_most("MB for logs", logs["launcher"], quiet["launcher"] + 20)
            targets.at_most("seconds to answer Ctrl-C", answered, 1)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
