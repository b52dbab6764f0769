"""Shows what a pretrained run will train on: one formatted example, and counts of the rest."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from dlctl.cli.render.console import plain
from dlctl.protocol.events import DataPreview
from dlctl.spec.units import pluralize

_MOST_LABELS = 12


def preview_lines(preview: DataPreview) -> Iterator[Text]:
    marks = "" if preview["labels"] else ", with the trained tokens in [[ ]]"
    yield plain(f"{preview['where']} as the model sees it{marks}:")
    example = Text()
    for text, is_trained in preview["pieces"]:
        example += plain(f"[[{text}]]", "bold green") if is_trained else plain(text, "dim")
    for line in example.split("\n"):
        yield Text("  ") + line
    if labels := preview["labels"]:
        more = f" and {len(labels) - _MOST_LABELS} more" if labels[_MOST_LABELS:] else ""
        yield plain(f"  label: {preview['label']} (of {', '.join(labels[:_MOST_LABELS])}{more})")
    for name, split in preview["splits"].items():
        packs = f" in {pluralize(split['packs'], 'pack')}" if split["packs"] else ""
        trained = "" if labels else f", {split['trained_tokens']:,} trained"
        longest = f" (the longest has {split['longest']:,})" if split["cut"] else ""
        yield plain(
            f"data.{name}: {pluralize(split['examples'], 'example')}{packs}, "
            f"{pluralize(split['tokens'], 'token')}{trained}; "
            f"{split['cut']:,} cut at max_length {preview['max_length']:,}{longest}",
            "yellow" if split["cut"] else "",
        )
    rank = preview["lora_rank"]
    yield plain(
        f"lora: adapters of rank {rank} train" if rank else "lora: off, so all weights train"
    )
