"""Chooses a generation engine, starts its server on a Unix socket, and waits until it generates."""

from __future__ import annotations

import contextlib
import http.client
import importlib.util
import json
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import dlctl
from dlctl.agent.probe.nvidia_smi import narrow_visible
from dlctl.errors import HostError, SpecError
from dlctl.protocol.serving import EngineInfo
from dlctl.protocol.task_specs import ReplicaTaskSpec
from dlctl.serving.worker.engine_model import EngineModel
from dlctl.spec.run.config import RunConfig

_VLLM = "vLLM"
_NEARLY_GREEDY = 1e-6
"""transformers batches a greedy request by sorting the vocabulary, and a cold one without that."""
_KEPT_LINES = 40
_PAGE_TOKENS = 256
_PREFILL_TOKENS = 2048
_PROBE = json.dumps({"prompt": "a", "max_tokens": 2})
_VLLM_SPARE_BYTES = 2 << 30
"""This is for vLLM's activations and CUDA graphs."""


class Engine:
    """An engine's server process. Only the end of its output is kept, as it logs every request."""

    def __init__(
        self, command: list[str], variables: dict[str, str], socket_name: str, info: EngineInfo
    ) -> None:
        self.socket, self.info = socket_name, info
        Path(socket_name).unlink(missing_ok=True)
        self.process = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._reader = threading.Thread(target=self._keep_output, daemon=True)
        self._reader.start()

    def wait_until_generating(self) -> bool:
        """Return whether the engine has answered a first request. If not, it has been ended."""
        while self.process.poll() is None:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if self._post("/v1/completions", _PROBE) == 200:
                    return True
                break
            time.sleep(0.05)
        self.process.kill()
        self.process.wait()
        return False

    def last_output(self) -> str:
        self._reader.join(0.1)  # A child of the engine may still hold the pipe.
        return "".join(self._lines.copy()).rstrip()

    def _keep_output(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            self._lines.append(line[-500:])

    def _post(self, path: str, body: str) -> int:
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(self.socket)
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            return connection.getresponse().status


def start_engine(config: RunConfig, model: EngineModel, spec: ReplicaTaskSpec) -> Engine:
    """Start the first engine that works, of those that `--engine` allows."""
    device, socket_name = torch.device(spec["device"]), f"engine-{spec['socket']}"
    variables = {
        "OMP_NUM_THREADS": str(spec["threads"]),
        "CUDA_VISIBLE_DEVICES": ""
        if device.type == "cpu"
        else narrow_visible(os.environ, [device.index]),
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    has_template = (model.folder / "chat_template.jinja").exists()
    failed: Engine | None = None
    for description, command in _commands(config, model, spec, socket_name):
        if failed:
            reason = failed.last_output().rpartition("\n")[2]
            print(
                f"{failed.info['name']} did not start ({reason}); trying {description}", flush=True
            )
        least = 0 if description == _VLLM else _NEARLY_GREEDY
        info = EngineInfo(
            name=description,
            least_temperature=least,
            has_chat_template=has_template,
            defaults=model.defaults,
        )
        engine = Engine(command, variables, socket_name, info)
        if engine.wait_until_generating():
            return engine
        failed = engine
    assert failed
    output = failed.last_output()
    raise HostError(
        f"{failed.info['name']} did not start: {output.rpartition(chr(10))[2]}",
        "if it ran out of memory, lower --batch-limit",
        traceback=output,
    )


def _commands(
    config: RunConfig, model: EngineModel, spec: ReplicaTaskSpec, socket_name: str
) -> Iterator[tuple[str, list[str]]]:
    """Yield each engine to try, with its command."""
    from transformers import AutoConfig

    assert config.pretrained
    wanted, on_gpu = spec["engine"], spec["device"] != "cpu"
    trusts = config.pretrained.trust_remote_code
    text_config = AutoConfig.from_pretrained(
        model.folder, trust_remote_code=trusts
    ).get_text_config()
    cache_tokens = spec["batch_limit"] * spec["tokens_per_request"]
    context = min(cache_tokens, getattr(text_config, "max_position_embeddings", cache_tokens))
    has_vllm = importlib.util.find_spec("vllm") is not None
    if wanted == "vllm" and not has_vllm:
        hint = "add vllm to environment.requirements, or use --engine transformers"
        raise SpecError(f"--engine vllm: {sys.executable} has no vllm", hint)
    if wanted == "vllm" or (wanted == "auto" and has_vllm and on_gpu):
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model.folder)]
        cache_bytes = _kv_bytes_per_token(text_config) * (cache_tokens + _PAGE_TOKENS)
        command += ["--uds", socket_name, "--max-model-len", str(context)]
        command += ["--max-num-seqs", str(spec["batch_limit"])]
        command += ["--kv-cache-memory-bytes", str(cache_bytes), *["--trust-remote-code"] * trusts]
        # vLLM would otherwise want nearly the whole device, which other replicas may share.
        weights = sum(path.stat().st_size for path in model.folder.glob("*.safetensors"))
        share = (weights + cache_bytes + _VLLM_SPARE_BYTES) / _device_bytes(spec["device"])
        yield _VLLM, [*command, "--gpu-memory-utilization", f"{min(share, 0.95):.3f}"]
    if wanted == "vllm":
        return
    options = {
        "force_model": str(model.folder),
        "device": "cuda:0" if on_gpu else "cpu",
        "trust_remote_code": trusts,
        "max_model_len": context,
        "log_level": "warning",
    }
    batching = {
        "continuous_batching": True,
        "cb_block_size": _PAGE_TOKENS,
        "cb_num_blocks": math.ceil(cache_tokens / _PAGE_TOKENS) + 1,
        "cb_max_batch_tokens": min(_PREFILL_TOKENS, cache_tokens),
    }
    script = str(Path(dlctl.__file__).parent / "serving" / "worker" / "transformers_server.py")
    command = [sys.executable, script, socket_name]
    yield "transformers with continuous batching", [*command, json.dumps(options | batching)]
    yield "transformers, one request at a time", [*command, json.dumps(options)]


def _kv_bytes_per_token(config: Any) -> int:
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * width * (config.dtype or torch.float32).itemsize


def _device_bytes(device: str) -> int:
    if device == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return torch.cuda.get_device_properties(device).total_memory
