"""The `dlctl init` command, which writes a starter project from the files in starter/."""

from __future__ import annotations

import os
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

import typer

from dlctl.cli.render.console import make_console, plain, print_next_commands, shell_path
from dlctl.errors import SpecError

_STARTER_FILES = {
    "transformer": ("run.yaml", "model.py", "data.py", "sample.py"),
    "chat": ("run.yaml", "chats.jsonl"),
    "classifier": ("run.yaml", "train.csv", "eval.csv"),
}


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", hidden=True)] = Path(),
    template: Annotated[
        Literal["transformer", "chat", "classifier"],
        typer.Option(
            metavar="transformer|chat|classifier",
            help="Write a small transformer that trains offline, or a project that fine-tunes a "
            "pretrained chat model or text classifier.",
            case_sensitive=False,
        ),
    ] = "transformer",
) -> None:
    """Write a small example project.

    DIR is the folder to write it in, and defaults to the current one. No file is overwritten.
    """
    starter, names = resources.files("dlctl.cli") / "starter" / template, _STARTER_FILES[template]
    files = {name: (starter / name).read_text(encoding="utf-8") for name in names}
    if template == "transformer":
        files["text.txt"] = _python_manual()
    if existing := [name for name in files if os.path.lexists(folder / name)]:
        raise SpecError(
            f"{folder / existing[0]} exists, and init overwrites nothing",
            f"name a new folder, like dlctl init {shell_path(Path(f'{folder.resolve()}-2'))}",
        )
    if not os.path.lexists(folder / ".gitignore"):
        files[".gitignore"] = "runs/\n__pycache__/\n"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        hint = "name a folder that you can write to"
        raise SpecError(f"cannot write to {folder}: {error.strerror}", hint) from None

    console = make_console(stderr=False)
    console.print(plain(f"wrote {', '.join(files)} in {folder}"), soft_wrap=True)
    run_file = shell_path(folder / "run.yaml")
    print_next_commands(
        console,
        [
            (f"dlctl train {run_file}", "on this machine"),
            (f"dlctl train {run_file} --hosts HOST1,HOST2", "on your machines"),
        ],
    )


def _python_manual() -> str:
    """Return the training text: the language reference that comes with Python, for help()."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        hint = "install Python's full standard library, or start from one of dlctl's examples"
        raise SpecError("this Python has no pydoc_data to take the text from", hint) from None
    paragraphs = (each for topic in topics.values() for each in topic.split("\n\n"))
    # Topics overlap, and a repeated paragraph would leak from training into evaluation.
    return "\n\n".join(dict.fromkeys(paragraphs))
