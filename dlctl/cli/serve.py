"""The `dlctl serve` command, which serves a trained run over HTTP."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dlctl.cli.options import (
    AcceptKeysOption,
    EnvOption,
    NoMemoryCheckOption,
    RunArgument,
    SetOption,
    VerboseOption,
)


def _option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **more)


def serve(
    run: RunArgument,
    weights: Annotated[
        Literal["last", "best"], _option("last|best", "Serve these weights.", case_sensitive=False)
    ] = "last",
    watch: Annotated[
        bool, typer.Option("--watch", help="Load new weights as the run writes them.")
    ] = False,
    update_code: Annotated[
        bool,
        typer.Option("--update-code", help="Use the project's current code in place of the run's."),
    ] = False,
    overrides: SetOption = None,
    env: EnvOption = None,
    no_memory_check: NoMemoryCheckOption = False,
    bind: Annotated[
        str, _option("ADDRESS", "Listen on this address. Any address but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[
        int, _option("N", "Listen on this port. 0 picks a free port.", min=0, max=65535)
    ] = 8000,
    token_file: Annotated[
        Path | None, _option("FILE", "Read the bearer token from this file, not from DLCTL_TOKEN.")
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Accept requests without a token.")
    ] = False,
    max_request_size: Annotated[
        str, _option("SIZE", "Refuse a request that is larger, as sent, decompressed or decoded.")
    ] = "64MiB",
    http_processes: Annotated[
        int | None,
        _option("N", "Parse requests in N processes. By default there are 1 to 4.", min=1, max=64),
    ] = None,
    workers: Annotated[
        int | None,
        _option("N", "Start N replicas on this machine. The default is one for each device."),
    ] = None,
    cluster: Annotated[
        Path | None, _option("FILE", "Start one replica on each worker task of this cluster spec.")
    ] = None,
    hosts: Annotated[
        str | None, _option("H1,H2", "Start one replica on each of these hosts.")
    ] = None,
    accept_new_host_keys: AcceptKeysOption = False,
    inference_mode: Annotated[
        str,
        _option(
            "MODE",
            "Join requests into batches (batched), run each alone (sequential), or run each "
            "alone on a thread of the server (inplace).",
        ),
    ] = "batched",
    load_balance: Annotated[
        str,
        _option(
            "MODE",
            "Use the replica that has been free the longest (fifo), or each in turn (round-robin).",
        ),
    ] = "fifo",
    batch_limit: Annotated[int, _option("N", "Put at most N rows in a batch.")] = 32,
    queue_limit: Annotated[int, _option("N", "Let at most N requests wait.")] = 64,
    queue_timeout: Annotated[
        str | None, _option("DURATION", "Refuse a request that waits this long for a replica.")
    ] = None,
    timeout: Annotated[
        str, _option("DURATION", "Treat a replica as hung if a batch takes this long.")
    ] = "60s",
    device: Annotated[str, _option("auto|cpu|cuda", "Run the replicas on this device.")] = "auto",
    threads: Annotated[int | None, _option("N", "Give each replica N torch threads.")] = None,
    engine: Annotated[
        str, _option("auto|transformers|vllm", "Generate a language model's text with this engine.")
    ] = "auto",
    verbose: VerboseOption = False,
) -> None:
    """Serve a trained model over HTTP.

    RUN is a run folder, its name, or `latest`. A pretrained language model gets OpenAI's API,
    and any other model the Open Inference Protocol (KServe v2). The server prints a curl command to
    try. It executes the run's code.
    """
    from dlctl.cli.prompts import make_connector
    from dlctl.cli.render.serve_log import ServeLog
    from dlctl.launch.detached.status import with_results
    from dlctl.records.folder import RunFolder
    from dlctl.serving.http.auth import Endpoint
    from dlctl.serving.serve import ModelServer
    from dlctl.serving.settings import InferenceSettings
    from dlctl.spec.load.spec_file import CliOverrides
    from dlctl.spec.units import parse_size_flag

    folder = with_results(RunFolder.find(run), make_connector())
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
        engine=engine,
    )
    max_request_bytes = parse_size_flag("--max-request-size", max_request_size)
    endpoint = Endpoint(bind, port, token_file, no_auth)
    log = ServeLog(endpoint)
    ModelServer(
        folder,
        CliOverrides(cluster, hosts, overrides or (), env or ()),
        settings,
        endpoint,
        log,
        use_best_weights=weights == "best",
        watch=watch,
        update_code=update_code,
        memory_check=not no_memory_check,
        max_request_bytes=max_request_bytes,
        http_processes=http_processes,
    ).run(make_connector(accept_new_host_keys))
