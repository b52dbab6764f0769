"""dlctl serve"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dlctl.cli.options import AcceptKeysOption, EnvOption, RunArgument, SetOption

_NETWORK, _REPLICAS = "Network", "Replicas"


def _option(panel: str, metavar: str | None, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=panel, **more)


def serve(
    run: RunArgument,
    weights: Annotated[
        Literal["last", "best"], typer.Option(case_sensitive=False, help="Which to serve.")
    ] = "last",
    watch: Annotated[
        bool, typer.Option("--watch", help="Take up new weights as the run writes them.")
    ] = False,
    update_code: Annotated[
        bool, typer.Option("--update-code", help="Serve the project's code as it is now.")
    ] = False,
    overrides: SetOption = None,
    env: EnvOption = None,
    no_memory_check: Annotated[
        bool, typer.Option("--no-memory-check", help="Start without checking that it fits.")
    ] = False,
    bind: Annotated[str, _option(_NETWORK, "ADDRESS", "Any other needs a token.")] = "127.0.0.1",
    port: Annotated[int, _option(_NETWORK, "N", "0 takes a free one.", min=0, max=65535)] = 8000,
    token_file: Annotated[
        Path | None, _option(_NETWORK, "FILE", "The bearer token, in place of DLCTL_TOKEN.")
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Ask for no token.", rich_help_panel=_NETWORK)
    ] = False,
    max_request_size: Annotated[
        str, _option(_NETWORK, "SIZE", "Also once unpacked and decoded.")
    ] = "64MiB",
    workers: Annotated[
        int | None, _option(_REPLICAS, "N", "On this machine; one for each device.")
    ] = None,
    cluster: Annotated[Path | None, _option(_REPLICAS, "FILE", "One on each worker task.")] = None,
    hosts: Annotated[str | None, _option(_REPLICAS, "H1,H2", "One on each host.")] = None,
    accept_new_host_keys: AcceptKeysOption = False,
    inference_mode: Annotated[
        str, _option(_REPLICAS, "MODE", "batched, sequential or inplace.")
    ] = "batched",
    load_balance: Annotated[str, _option(_REPLICAS, "MODE", "fifo or round-robin.")] = "fifo",
    batch_limit: Annotated[int, _option(_REPLICAS, "N", "Rows in a batch.")] = 32,
    queue_limit: Annotated[int, _option(_REPLICAS, "N", "Requests that may wait.")] = 64,
    queue_timeout: Annotated[
        str | None, _option(_REPLICAS, "DURATION", "The longest wait for a free replica.")
    ] = None,
    timeout: Annotated[str, _option(_REPLICAS, "TIME", "After which one counts as hung.")] = "60s",
    device: Annotated[str, _option(_REPLICAS, "KIND", "auto, cpu or cuda.")] = "auto",
    threads: Annotated[int | None, _option(_REPLICAS, "N", "Of torch, in each.")] = None,
) -> None:
    """Serve a trained run over HTTP, by the Open Inference Protocol."""
    from dlctl.cli.prompts import make_dialer
    from dlctl.cli.render.serve_log import ServeLog
    from dlctl.records.folder import RunFolder
    from dlctl.serving.http.auth import Endpoint
    from dlctl.serving.serve import ModelServer
    from dlctl.serving.settings import InferenceSettings
    from dlctl.spec.load.spec_file import CliOverrides
    from dlctl.spec.units import parse_size_flag

    folder = RunFolder.find(run)
    settings = InferenceSettings.from_arguments(
        "dlctl serve",
        workers=workers,
        inference_mode=inference_mode,
        load_balance=load_balance,
        batch_limit=batch_limit,
        queue_limit=queue_limit,
        queue_timeout=queue_timeout,
        timeout=timeout,
        device=device,
        threads=threads,
    )
    most_bytes = parse_size_flag("--max-request-size", max_request_size)
    access = Endpoint(bind, port, token_file, no_auth)
    news = ServeLog(access)
    ModelServer(
        folder,
        CliOverrides(cluster, hosts, overrides or (), env or ()),
        settings,
        access,
        news,
        news.show_endpoint,
        use_best_weights=weights == "best",
        watch=watch,
        update_code=update_code,
        memory_check=not no_memory_check,
        max_request_bytes=most_bytes,
    ).run(make_dialer(accept_new_host_keys))
