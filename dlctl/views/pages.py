"""This module fills the HTML templates. The pages need no network and no JavaScript."""

from __future__ import annotations

import functools
from typing import Any

import jinja2

from dlctl.spec.units import format_duration, format_size


def render(template: str, **values: Any) -> str:
    """Return a page from dlctl/views/templates/, filled with these values."""
    return _environment().get_template(template).render(**values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dlctl.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": format_size, "duration": format_duration}
    return environment
