"""Prints the output of `dlctl serve`."""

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

_MAX_INLINE_BODY = 160
"""A longer example request is fetched by a second curl, and not written into the command."""
_MAX_LISTED = 8


class ServeLog:
    """Prints the server's progress, warnings and endpoint, and the output of its replicas."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._console = make_console(stderr=False, survive_broken_pipe=True)

    def info(self, line: str) -> None:
        self._print(plain(line))

    def warn(self, line: str) -> None:
        self._print(warning_text(line))

    def print_output(self, task: str, text: str) -> None:
        with contextlib.suppress(OSError):
            print_task_output(self._console, task, text)

    def show_memory(self, report: MemoryReport) -> None:
        self.info(memory_line(report.to_json()))

    def show_endpoint(self, name: str, manager: ReplicaManager, codec: KServeCodec) -> None:
        url, metadata = f"{self._endpoint.url}/v2/models/{quote(name)}", codec.metadata(1)
        places = [f"{slot.host} ({slot.device})" for slot in manager.slots]
        hosts = ", ".join(list(dict.fromkeys(places))[:_MAX_LISTED])
        rows = [("weights", manager.version.weights.source)]
        rows.append(("replicas", f"{len(places)} on {hosts}"))
        for kind in ("input", "output"):
            for each in metadata[f"{kind}s"][:_MAX_LISTED]:
                rows.append((kind, f"{each['name']} {each['datatype']} {each['shape']}"))
        heading = Text.assemble(
            ("serving", "bold green"), plain(f" {name} at {self._endpoint.url}")
        )
        self._print(heading, *(plain(f"  {label:<8} {text}") for label, text in rows))
        if manager.signature and not manager.signature["has_rows"]:
            self.warn("not every output has a row for each input row, so each request runs alone")
        self.info(f"\ntry it:\n  {self._curl_line(url, codec)}\n")

    def _curl_line(self, url: str, codec: KServeCodec) -> str:
        curl, file = "curl -sg" if "[" in url else "curl -s", self._endpoint.token_file
        if self._endpoint.token:
            token = f"$(cat {shlex.quote(str(file))})" if file else f"${TOKEN_VARIABLE}"
            curl += f' -H "Authorization: Bearer {token}"'
        body, infer = json.dumps(codec.example(), separators=(",", ":")), f"{url}/infer"
        if len(body) <= _MAX_INLINE_BODY:
            return f"{curl} {shlex.quote(infer)} -d {shlex.quote(body)}"
        return f"{curl} {shlex.quote(f'{url}/example')} | {curl} {shlex.quote(infer)} -d @-"

    def _print(self, *lines: Text) -> None:
        with contextlib.suppress(OSError):  # a failed write must not stop the server
            self._console.print(Text("\n").join(lines), soft_wrap=True)
