"""What users' programs may rely on. public-names.txt only ever gains lines."""

import inspect
import re
from pathlib import Path

import typer

import dlctl
from dlctl.cli.app import app
from dlctl.errors import DlctlError
from dlctl.hosts.cluster_check import ClusterCheck
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import ScriptSettings
from tests.support import ROOT, command

MANUAL = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
PINNED = Path(__file__).with_name("public-names.txt")


def flags(command, words="dlctl"):
    yield words
    for parameter in command.params:
        yield from (f"{words} {name}" for name in parameter.opts if name.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{words} {name}")


def arguments(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if each.kind is each.KEYWORD_ONLY else place
        default = "" if each.default is each.empty else f"={each.default!r}"
        if each.name != "self" and not each.name.startswith("_"):
            yield f"{name}({each.name}{default}) {where}"


def python_names():
    for name in dlctl.__all__:
        thing, name = getattr(dlctl, name), f"dlctl.{name}"
        yield name
        if inspect.isfunction(thing):
            yield from arguments(name, thing)
            continue
        if issubclass(thing, DlctlError):
            yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:-3])
            yield f"{name} exits with {thing.exit_code}"
            continue
        fields = getattr(thing, "model_fields", None) or getattr(thing, "__dataclass_fields__", {})
        own = {**vars(thing), **fields, **getattr(thing, "__members__", {})}
        for member, value in own.items():
            value = getattr(value, "__func__", value)
            is_documented = member.isupper() or re.search(rf"[`. ]{member}[`(,]", MANUAL)
            if is_documented:
                yield f"{name}.{member}"
            is_made_by_users = member == "__init__" and not fields and name != "dlctl.MemoryReport"
            if inspect.isfunction(value) and (is_made_by_users or is_documented):
                yield from arguments(f"{name}.{member}".removesuffix(".__init__"), value)


def settings():
    schema = RunConfig.model_json_schema()
    sections = {
        "RunConfig": schema,
        "script": ScriptSettings.model_json_schema(),
        **schema["$defs"],
    }
    for section, each in sections.items():
        yield from (f"setting {section}.{name}" for name in each.get("properties", ()))


def keys(name, document):
    for key, value in document.items():
        yield f"{name}.{key}"
        value = value[0] if isinstance(value, list) and value else value
        varying = ("config", "memory", "parts", "phases", "jobs", "gpus", "devices")
        if isinstance(value, dict) and key not in varying:
            yield from keys(f"{name}.{key}", value)


def json_keys(project):
    for name, *words in (
        ("train", "run.yaml", "--json", "--set=a=1"),
        ("train", "run.yaml", "--json", "--dry-run", "--no-memory-check"),
        ("memory-report", "run.yaml", "--json"),
        ("cluster", "show", "run.yaml", "--format=json"),
        ("cluster", "check", "run.yaml", "--json"),
        ("clean", "run.yaml", "--json"),
    ):
        yield from keys(f"json {name}", command.dlctl(name, *words, cwd=project).json)
    yield from keys("json cluster", ClusterCheck({}, {("a", "b"): 1}).to_json())


def public_names(project):
    return {*flags(typer.main.get_command(app)), *python_names(), *settings(), *json_keys(project)}


def test_no_public_name_is_dropped_and_each_new_one_is_pinned(project):
    now, pinned = public_names(project), set(PINNED.read_text().splitlines())
    assert sorted(pinned - now) == [], "programs that were written against a release need these"
    assert sorted(now - pinned) == [], f"add these lines to {PINNED.name}"
