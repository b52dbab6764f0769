"""Prints the output of `dlctl serve`."""

from __future__ import annotations

import contextlib
import json
import shlex
from typing import Any
from urllib.parse import quote

from rich.text import Text

from dlctl.cli.render.console import make_console, plain, warning_text
from dlctl.cli.render.display import print_task_output
from dlctl.cli.render.format import memory_line
from dlctl.memory.report import MemoryReport
from dlctl.serving.batcher import Batcher
from dlctl.serving.generation.pool import EnginePool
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

    def show_endpoint(
        self, name: str, manager: ReplicaManager[Batcher], codec: KServeCodec, labels: list[str]
    ) -> None:
        url, metadata = f"{self._endpoint.url}/v2/models/{quote(name)}", codec.metadata(1)
        rows = []
        for kind in ("input", "output"):
            for each in metadata[f"{kind}s"][:_MAX_LISTED]:
                rows.append((kind, f"{each['name']} {each['datatype']} {each['shape']}"))
        if labels:
            more = ", ..." if labels[_MAX_LISTED:] else ""
            rows.append(("labels", ", ".join(labels[:_MAX_LISTED]) + more))
        self._show_heading(name, manager, rows)
        if manager.signature and not manager.signature["has_rows"]:
            self.warn("not every output has a row for each input row, so each request runs alone")
        self.info(f"\ntry it:\n  {self._curl_line(url, codec)}\n")

    def show_openai_endpoint(
        self, name: str, manager: ReplicaManager[EnginePool], has_chat: bool
    ) -> None:
        url = f"{self._endpoint.url}/v1"
        engines = dict.fromkeys(each.engine["name"] for each in manager.batcher.replicas)
        rows = [("engine", "; ".join(engines)), ("OpenAI", f"base_url {url}, model {name}")]
        self._show_heading(name, manager, rows)
        request: dict[str, Any] = {"prompt": "Once upon a time", "max_tokens": 40}
        if has_chat:
            request = {"messages": [{"role": "user", "content": "Who are you?"}]}
        url += "/chat/completions" if has_chat else "/completions"
        body = json.dumps(request, separators=(",", ":"))
        self.info(f"\ntry it:\n  {self._curl()} {shlex.quote(url)} -d {shlex.quote(body)}\n")

    def _show_heading(
        self, name: str, manager: ReplicaManager[Any], rows: list[tuple[str, str]]
    ) -> None:
        places = [f"{slot.host} ({slot.device})" for slot in manager.slots]
        hosts = ", ".join(list(dict.fromkeys(places))[:_MAX_LISTED])
        rows = [
            ("weights", manager.version.weights.source),
            ("replicas", f"{len(places)} on {hosts}"),
            *rows,
        ]
        heading = Text.assemble(
            ("serving", "bold green"), plain(f" {name} at {self._endpoint.url}")
        )
        self._print(heading, *(plain(f"  {label:<8} {text}") for label, text in rows))

    def _curl(self) -> str:
        curl = "curl -sg" if "[" in self._endpoint.url else "curl -s"
        if self._endpoint.token:
            file = self._endpoint.token_file
            token = f"$(cat {shlex.quote(str(file))})" if file else f"${TOKEN_VARIABLE}"
            curl += f' -H "Authorization: Bearer {token}"'
        return curl

    def _curl_line(self, url: str, codec: KServeCodec) -> str:
        curl = self._curl()
        body, infer = json.dumps(codec.example(), separators=(",", ":")), f"{url}/infer"
        if len(body) <= _MAX_INLINE_BODY:
            return f"{curl} {shlex.quote(infer)} -d {shlex.quote(body)}"
        return f"{curl} {shlex.quote(f'{url}/example')} | {curl} {shlex.quote(infer)} -d @-"

    def _print(self, *lines: Text) -> None:
        with contextlib.suppress(OSError):  # a failed write must not stop the server
            self._console.print(Text("\n").join(lines), soft_wrap=True)
