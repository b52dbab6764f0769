"""The packages of the `hf` extra, and which of them a run needs."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterable

from dlctl.errors import SettingError
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.environment import parse_requirement

TRANSFORMERS, PEFT, DATASETS = "transformers>=5.27", "peft>=0.22", "datasets>=5.2"
SERVING = ("accelerate>=1.1", "fastapi", "openai>=1.98", "uvicorn")
"""These are what `transformers serve` imports."""


def packages_for(config: RunConfig) -> list[str]:
    """Return the requirements for building a pretrained run's model and data."""
    wanted = {TRANSFORMERS: True, PEFT: config.lora, DATASETS: config.data.has_text}
    return [line for line, is_wanted in wanted.items() if config.pretrained and is_wanted]


def check_installed(requirements: Iterable[str]) -> None:
    """Raise a SettingError if this Python lacks one of these, or has too old a release."""
    for wanted in filter(None, map(parse_requirement, requirements)):
        try:
            version = importlib.metadata.version(wanted.name)
        except importlib.metadata.PackageNotFoundError:
            found = "does not have it"
        else:
            if wanted.specifier.contains(version, prereleases=True):
                continue
            found = f"has {version}"
        problem = f"needs {wanted}, and this Python {found}"
        raise SettingError(("model", "pretrained"), problem, "run: pip install 'dlctl[hf]'")
