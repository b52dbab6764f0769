"""What `dlctl serve` prints."""

from __future__ import annotations

import contextlib
import json
import shlex
from urllib.parse import quote

from rich.text import Text

from dlctl.cli.render.console import make_console, plain, warning_text
from dlctl.cli.render.display import print_task_output
from dlctl.cli.render.format import memory_line
from dlctl.memory.report import MemoryReport
from dlctl.serving.http.auth import TOKEN_VARIABLE, Endpoint
from dlctl.serving.http.kserve_v2 import KServeCodec
from dlctl.serving.replica_manager import ReplicaManager

_LONGEST_INLINE = 160
_MOST_LISTED = 8


class ServeLog:
    def __init__(self, access: Endpoint) -> None:
        self._access, self._console = access, make_console(stderr=False)

    def info(self, line: str) -> None:
        self._print(plain(line))

    def warn(self, line: str) -> None:
        self._print(warning_text(line))

    def print_output(self, task: str, text: str) -> None:
        with contextlib.suppress(OSError):
            print_task_output(self._console, task, text)

    def show_memory(self, report: MemoryReport) -> None:
        self.info(memory_line(report.to_json()))

    def show_endpoint(self, name: str, engine: ReplicaManager, protocol: KServeCodec) -> None:
        url, metadata = f"{self._access.url}/v2/models/{quote(name)}", protocol.metadata(1)
        places = [f"{seat.host} ({seat.device})" for seat in engine.slots]
        hosts = ", ".join(list(dict.fromkeys(places))[:_MOST_LISTED])
        rows = [("weights", engine.version.weights.source)]
        rows.append(("replicas", f"{len(places)} on {hosts}"))
        for kind in ("input", "output"):
            for each in metadata[f"{kind}s"][:_MOST_LISTED]:
                rows.append((kind, f"{each['name']} {each['datatype']} {each['shape']}"))
        heading = Text.assemble(("serving", "bold green"), plain(f" {name} at {self._access.url}"))
        self._print(heading, *(plain(f"  {label:<8} {text}") for label, text in rows))
        if engine.signature and not engine.signature["has_rows"]:
            self.warn("not every output has a row for each input row, so each request runs alone")
        self.info(f"\ntry it:\n  {self._curl_line(url, protocol)}\n")

    def _curl_line(self, url: str, protocol: KServeCodec) -> str:
        curl, file = "curl -sg" if "[" in url else "curl -s", self._access.token_file
        if self._access.token:
            token = f"$(cat {shlex.quote(str(file))})" if file else f"${TOKEN_VARIABLE}"
            curl += f' -H "Authorization: Bearer {token}"'
        body, infer = json.dumps(protocol.example(), separators=(",", ":")), f"{url}/infer"
        if len(body) <= _LONGEST_INLINE:
            return f"{curl} {shlex.quote(infer)} -d {shlex.quote(body)}"
        return f"{curl} {shlex.quote(f'{url}/example')} | {curl} {shlex.quote(infer)} -d @-"

    def _print(self, *lines: Text) -> None:
        with contextlib.suppress(OSError):  # a reader that has left is no reason to stop serving
            self._console.print(Text("\n").join(lines), soft_wrap=True)
