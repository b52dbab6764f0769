"""Finds a pretrained model's files, on the Hugging Face Hub or in a folder. It imports no torch.

The config and tokenizer are fetched apart from the weights, because the checks need only those.
"""

from __future__ import annotations

import contextlib
import fnmatch
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlctl.errors import DlctlError, SettingError
from dlctl.protocol.paths import PRETRAINED
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.pretrained import HUB_NAME, PretrainedModel
from dlctl.spec.units import format_size

KEY, REVISION_KEY = ("model", "pretrained"), ("model", "revision")
FOLDER_VARIABLE = "DLCTL_PRETRAINED_DIR"
"""In a task, this names the folder in which the launcher has put the model's files."""
TOKEN_VARIABLE = "HF_TOKEN"
WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.tiktoken", "*.codes")
_FINGERPRINT_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14
_PROGRESS_SECONDS = 2
_LOGIN_HINT = f"export {TOKEN_VARIABLE}, or run: hf auth login"

Progress = Callable[[str], None]


@dataclass(frozen=True)
class ModelFiles:
    """The folder on this machine that has a model's config and tokenizer, and maybe its weights."""

    folder: Path
    hub_name: str | None
    """None if the user named the folder."""
    revision: str
    """The commit on the Hub, or a folder's fingerprint."""
    small_files: list[str]
    """The names of the config's and the tokenizer's files."""

    def context_length(self) -> int | None:
        """Return the most tokens that the model takes, if its config says so."""
        config = _read_json(self.folder / "config.json")
        config = config.get("text_config") or config
        return config.get("max_position_embeddings") or config.get("n_positions")

    def published_dtype(self) -> str | None:
        config = _read_json(self.folder / "config.json")
        return config.get("dtype") or config.get("torch_dtype")


def find_model(model: PretrainedModel, project: Path) -> ModelFiles:
    """Find the model's config and tokenizer. They are downloaded if they are not in the cache."""
    patterns = [*_SMALL_FILES, *(["*.py"] if model.trust_remote_code else [])]
    own_folder = model.folder(project)
    folder = own_folder or _download_small_files(model, patterns)
    names = sorted(
        path.name
        for path in folder.iterdir()
        if path.is_file() and any(fnmatch.fnmatch(path.name, each) for each in patterns)
    )
    if "config.json" not in names:
        hint = "name a model that transformers saved with save_pretrained"
        if "adapter_config.json" in names:
            hint = "it is an adapter; merge it first, as `dlctl export RUN DIR --merge` does"
        raise SettingError(KEY, f"{model.pretrained} has no config.json", hint)
    if not own_folder:
        return ModelFiles(folder, model.pretrained, folder.name, names)
    revision = _fingerprint(folder)
    if model.revision not in (None, revision):
        raise SettingError(
            REVISION_KEY,
            f"{folder} does not hold revision {model.revision}, but {revision}",
            "if a run recorded it, put back the files that the run began with",
            "otherwise remove it, as a folder has only one revision",
        )
    return ModelFiles(folder, None, revision, names)


def pin_model(config: RunConfig, project: Path) -> RunConfig:
    """Fill in the model's revision, and a folder's full path, so that a resume finds the same."""
    assert config.pretrained
    files = find_model(config.pretrained, project)
    name = files.hub_name or str(files.folder)
    return config.with_pretrained(pretrained=name, revision=files.revision)


def use_shipped_model(agent_folder: Path) -> None:
    """Make `model_folder` find the files that the launcher has put in this agent's folder."""
    os.environ.pop(FOLDER_VARIABLE, None)
    if (agent_folder / PRETRAINED).is_dir():
        os.environ[FOLDER_VARIABLE] = str(agent_folder / PRETRAINED)


def model_folder(model: PretrainedModel, *, with_weights: bool = False) -> Path:
    """Return the folder to load the model from. The working directory must be the project."""
    if shipped := os.environ.get(FOLDER_VARIABLE):
        return Path(shipped)
    files = find_model(model, Path.cwd())
    if with_weights and files.hub_name:
        download_weights(files.hub_name, files.revision, files.folder, print)
    return files.folder


def weights_in(folder: Path) -> list[str]:
    """Return the names of the folder's weights files, or nothing unless it has them all."""
    complete = (names for names in _weights_candidates(folder) if _has_all(folder, names))
    return next(complete, [])


def download_weights(
    name: str, commit: str, folder: Path, on_progress: Progress
) -> dict[str, Path]:
    """Get the weights into this machine's Hugging Face cache, and return their paths by name.

    `folder` has the model's small files, which may list the weights files.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def download(file: str) -> Path:
        bar = _progress_bar(file, on_progress)
        return Path(hf_hub_download(name, file, revision=commit, tqdm_class=bar))

    with _explaining_hub_errors(name):
        for files in _weights_candidates(folder):
            with contextlib.suppress(RemoteEntryNotFoundError):
                return {file: download(file) for file in files}
    hint = "name the model's original repository, and not a GGUF or ONNX copy"
    raise SettingError(KEY, f"{name} has no {WEIGHTS_FILES[0]}", hint)


def _weights_candidates(folder: Path) -> list[list[str]]:
    """Return the sets of files that may hold the weights, with the most likely first."""
    indexes = [folder / f"{name}.index.json" for name in WEIGHTS_FILES]
    listed: list[dict[str, str]] = [
        _read_json(index).get("weight_map", {}) if index.exists() else {} for index in indexes
    ]
    if any(Path(name).name != name for each in listed for name in each.values()):
        hint = "save the model again with save_pretrained"
        raise SettingError(KEY, "its index lists weights outside its own folder", hint)
    return [
        sorted(set(each.values())) or [name]
        for each, name in zip(listed, WEIGHTS_FILES, strict=True)
    ]


def _has_all(folder: Path, names: list[str]) -> bool:
    return all((folder / name).is_file() for name in names)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        hint = "download or save the model again"
        raise SettingError(KEY, f"cannot read {path}: {error}", hint) from None


def _download_small_files(model: PretrainedModel, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    if not HUB_NAME.fullmatch(model.pretrained):
        hint = "a folder is relative to the run file; a name on the Hub is like OWNER/MODEL"
        raise SettingError(KEY, f"there is no folder {model.pretrained} on this machine", hint)
    with _explaining_hub_errors(model.pretrained):
        folder = snapshot_download(
            model.pretrained,
            revision=model.revision,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            tqdm_class=_progress_bar("", lambda line: None),
        )
    return Path(folder)


@contextlib.contextmanager
def _explaining_hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except DlctlError:  # Ctrl-C raises one.
        raise
    except errors.GatedRepoError:
        hint = "accept its licence on its page on the Hub"
        raise SettingError(KEY, f"{name} is gated", hint, f"then {_LOGIN_HINT}") from None
    except errors.RevisionNotFoundError:
        hint = "give one of its branches, tags or commits, or remove it"
        raise SettingError(REVISION_KEY, f"{name} has no such revision", hint) from None
    except Exception as error:  # the library passes on the errors of its HTTP client as they are
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise SettingError(
                KEY,
                f"{name} is not a folder, and the Hub has no such model that you may read",
                "check its name, which is like OWNER/MODEL",
                f"if it is private or gated, {_LOGIN_HINT}",
            ) from None
        reason = str(cause).strip().partition("\n")[0][:200] or type(cause).__name__
        raise SettingError(
            KEY,
            f"cannot download {name}: {reason}",
            "check this machine's network and disk, or name a folder that holds the model",
        ) from None


def _progress_bar(file: str, on_progress: Progress) -> Any:
    """Return a tqdm class that reports a line every few seconds, and draws nothing."""
    from tqdm import tqdm

    class LineProgress(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"disable": True})
            self._reported_at = -float("inf")

        def update(self, n: float | None = 1) -> None:
            self.n += int(n or 0)
            if self.total and time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
                self._reported_at = time.monotonic()
                share = f"{format_size(self.n)} of {format_size(int(self.total))}"
                on_progress(f"downloading {file}, {share}")

    return LineProgress


def _fingerprint(folder: Path) -> str:
    """Tell one set of weights from another by samples, as reading them all would take minutes."""
    digest = hashlib.sha256()
    for name in weights_in(folder) or ["config.json"]:
        size = (folder / name).stat().st_size
        digest.update(f"{name} {size}".encode())
        with (folder / name).open("rb") as file:
            for offset in range(0, size, max(size // _FINGERPRINT_SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return f"local-{digest.hexdigest()[:16]}"
