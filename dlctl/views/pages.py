"""This module fills the HTML templates. The pages need no network and no JavaScript."""

from __future__ import annotations

import functools
import re
from typing import Any

import jinja2

from dlctl.spec.units import format_duration, format_size

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def render(template: str, **values: Any) -> str:
    """Return a page from dlctl/views/templates/, filled with these values."""
    return _environment().get_template(template).render(**values)


def _without_control_codes(value: Any) -> Any:
    """Write control characters as escapes, as a page may be printed in a terminal too."""
    return _CONTROL.sub(lambda code: ascii(code[0])[1:-1], value) if type(value) is str else value


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dlctl.views"),
        autoescape=True,
        finalize=_without_control_codes,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": format_size, "duration": format_duration}
    return environment
