"""This module renders the page of `dlctl compare --html`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dlctl.views.history import RunHistory
from dlctl.views.pages import render
from dlctl.views.run_page import LINE_COLOURS, curve_chart

_DASHES = ("none", "6 3", "2 3", "8 3 2 3")


def comparison_page(
    names: Sequence[str],
    histories: Sequence[RunHistory],
    sections: Mapping[str, Sequence[tuple[str, list[str]]]],
    code: str,
) -> str:
    """Return the page's HTML. Each run has one colour, and dashes once the colours run out."""
    runs = dict(zip(names, histories, strict=True))
    metrics = dict.fromkeys(
        m for history in histories for m, each in history.curves.items() if each
    )
    curves = {
        metric: curve_chart(
            metric, {n: h.curves[metric] for n, h in runs.items() if h.curves[metric]}
        )
        for metric in metrics
    }
    count = len(LINE_COLOURS)
    styles = {
        name: (LINE_COLOURS[number % count], _DASHES[number // count % len(_DASHES)])
        for number, name in enumerate(names)
    }
    return render("comparison.html", styles=styles, curves=curves, sections=sections, code=code)
