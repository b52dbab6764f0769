"""Prints a run in a few lines: its plan, its status or its result, and what to type next."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from dlctl.cli.render.console import (
    STATUS_STYLES,
    format_metrics,
    one_line,
    plain,
    print_next_commands,
    print_warning,
    print_wrapped,
    shell_path,
    warning_text,
)
from dlctl.cli.render.data_preview import preview_lines
from dlctl.cli.render.format import format_speed, format_step, memory_line, progress_line
from dlctl.cli.render.live_view import task_table
from dlctl.launch.detached.status import NEVER_STARTED
from dlctl.launch.launcher import Plan
from dlctl.records.bottlenecks import PLAN_ADVICE
from dlctl.records.folder import RunFolder
from dlctl.records.paths import display_path
from dlctl.records.state import RunState
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.placement.roles import nproc_per_node, run_hosts
from dlctl.spec.run.script import AnyConfig, ScriptConfig
from dlctl.spec.units import format_duration, format_size, pluralize

_MAX_TASKS = 40
_MAX_EXCLUDED = 10
_COUNTED: dict[object, str] = {"gpu": "GPU", "cpu": "core", "auto": "GPU, or else core"}
_NO_MEMORY_CHECK = "not checked; a script is traced only with --budget or --require-fit"


def print_plan(console: Console, plan: Plan) -> None:
    """Print what a dry run would start and ship."""
    result, config = plan.result(), plan.memory_check.config
    settings = run_hosts(config)
    is_script = isinstance(config, ScriptConfig)
    picks_device = isinstance(config, ScriptConfig) or config.training.device == "auto"
    lines = [f"{config.name}: {_describe_work(config, len(plan.placement.workers))}"]
    for task in plan.placement.tasks:
        # A dry run connects to no host, so it may not know which GPUs a host has.
        are_gpus_unknown = plan.placement.hosts[task.host].gpus is None
        is_device_unknown = are_gpus_unknown and picks_device
        may_have_gpu = task.device == "cpu" and task.role != "ps"
        device = "a GPU if it has one" if is_device_unknown and may_have_gpu else task.device
        unit = _COUNTED.get(nproc_per_node(config))
        lists_gpus = settings[task.host].devices and unit != "core"
        if unit and are_gpus_unknown and not lists_gpus and task.role == "worker":
            device = f"and one more for each further {unit}"
        lines.append(f"  {task.name} on {task.host}, {device}")
    files = plan.selection.files
    lines.append(f"ships {pluralize(len(files), 'file') if files else 'the saved code'}")
    excluded = list(plan.selection.excluded.items())
    lines += [f"  not {name}: {reason}" for name, reason in excluded[:_MAX_EXCLUDED]]
    lines += (
        [f"  and {len(excluded) - _MAX_EXCLUDED} more left out"] if excluded[_MAX_EXCLUDED:] else []
    )
    lines += [memory_line(result.memory)] if result.memory else []
    lines += [f"memory: {_NO_MEMORY_CHECK}"] if is_script and not result.memory else []
    print_wrapped(console, map(plain, lines))
    if plan.preview:
        console.print(Text("\n").join(preview_lines(plan.preview)), soft_wrap=True)
    for warning in result.warnings:
        print_warning(warning)
    console.print("Nothing was started. To train, run the same command without --dry-run.")


def _describe_work(config: AnyConfig, workers: int) -> str:
    unit = _COUNTED.get(nproc_per_node(config))
    if isinstance(config, ScriptConfig):
        python = [] if config.script.is_program else ["python"]
        each = f", once for each {unit}" if unit else ""
        return shlex.join([*python, *config.script.command]) + each
    training = config.training
    length = (
        pluralize(training.steps, "step") if training.steps else pluralize(training.epochs, "epoch")
    )
    workers_per_step = 1 if config.strategy.is_async else workers
    per_step = pluralize(workers_per_step * training.batch_size * training.accumulate, "example")
    if unit:
        each = pluralize(training.batch_size * training.accumulate, "example")
        return f"{config.strategy.kind} for {length}, a worker on each {unit} with {each} a step"
    return f"{config.strategy.kind} for {length}, {per_step} a step"


def _print_script_result(console: Console, state: RunState) -> None:
    folder, hosts = RunFolder(state.folder), {task.host for task in state.tasks.values()}
    took = format_duration(state.last_event_at - state.launched_at)
    where = f"{pluralize(len(state.tasks), 'task')} on {pluralize(len(hosts), 'host')}"
    work = f"{pluralize(state.step, 'step')}, {where}" if state.step else where
    heading = Text.assemble(("succeeded", "bold green"), plain(f" in {took}: {work}"))
    rows = {"metrics": format_metrics(state.metrics), "restarts": str(state.restarts or "")}
    rows["memory"] = "" if state.memory else _NO_MEMORY_CHECK
    rows["outputs"] = display_path(folder.outputs) if folder.outputs.exists() else ""
    rows["logs"] = display_path(folder.logs)
    rows["report"] = display_path(folder.report) if state.step or state.metrics else ""
    print_wrapped(console, [Text(), heading, *_rows(rows)])
    print_next_commands(console, _commands_to_look_at(state))


def _commands_to_look_at(state: RunState) -> list[tuple[str, str]]:
    """Return the commands that show or use the results of a run that has succeeded."""
    run = shell_path(state.folder)
    if state.script:
        return [(f"dlctl logs {run}", "read its output")]
    return [(f"dlctl serve {run}", "serve the model"), (f"dlctl report {run}", "see its curves")]


def print_result(
    console: Console, state: RunState, run_file: Path | None = None, flags: Sequence[str] = ()
) -> None:
    """Print the result of a run that has succeeded. `flags` gave it its hosts and settings."""
    if state.script:
        _print_script_result(console, state)
        return
    folder = RunFolder(state.folder)
    seconds = state.training_seconds
    rate = format_speed(state.trained_examples / seconds if seconds else None)
    took = format_duration(state.last_event_at - state.launched_at)
    work = f"{pluralize(state.step, 'step')}, {pluralize(state.examples, 'example')}, {rate}"
    rows = {"metrics": format_metrics(state.metrics), "memory": _describe_memory(state)}
    rows["restarts"] = str(state.restarts or "")
    rows["model"] = display_path(
        folder.model_folder if folder.model_folder.is_dir() else folder.model
    )
    if state.best:
        rows["best"] = f"{display_path(folder.best)} ({_describe_best(state)})"
    rows["outputs"] = display_path(folder.outputs) if folder.outputs.exists() else ""
    rows["report"] = display_path(folder.report)
    heading = Text.assemble(("succeeded", "bold green"), f" in {took}: {work}")
    lines = _rows(rows)
    if advice := state.advice:
        lines += [Text(), plain("\n  ".join(advice), "yellow")]
    print_wrapped(console, [Text(), heading, *lines])
    print_next_commands(console, _commands_after_success(state, run_file, flags))


def _commands_after_success(
    state: RunState, run_file: Path | None, flags: Sequence[str]
) -> list[tuple[str, str]]:
    folder = RunFolder(state.folder)
    run = shell_path(folder.path)
    if state.best and state.best["step"] != state.step:
        score = format_metrics({state.best["metric"]: state.best["value"]})
        commands = [
            (f"dlctl serve {run} --weights best", f"serve the best, at {score}"),
            (f"dlctl serve {run}", "serve the last weights"),
        ]
    else:
        commands = [(f"dlctl serve {run}", "serve the model")]
    if (folder.model_folder / "adapter_config.json").exists():
        commands.append((f"dlctl export {run} merged --merge", "merge the adapter"))
    training = state.settings.get("training", {"epochs": state.total_epochs or 1})
    unit = "steps" if training.get("steps") else "epochs"
    doubled = f"training.{unit}={2 * training[unit]}"
    commands.append((f"dlctl train --resume {run} --set {doubled}", "train longer"))
    if run_file:
        file = shell_path(run_file)
        if all(task.host == LOCALHOST for task in state.tasks.values()):
            commands.append((f"dlctl train {file} --hosts HOST1,HOST2", "on your machines"))
        elif PLAN_ADVICE in state.advice:
            commands.append((f"dlctl plan {file} {shlex.join(flags)}".strip(), "find a faster way"))
        commands.append((f"dlctl memory-report {file}", "see what else fits"))
    if folder.tensorboard.exists():
        commands.append((f"tensorboard --logdir {shell_path(folder.tensorboard)}", ""))
    return commands


def print_detached(console: Console, state: RunState) -> None:
    run = shell_path(state.folder)
    console.print(
        plain(f"{run} is {state.status}, and goes on without this terminal"), soft_wrap=True
    )
    purposes = {"attach": "watch it", "status": "show its status", "stop": "save and stop it"}
    print_next_commands(
        console, [(f"dlctl {verb} {run}", purpose) for verb, purpose in purposes.items()]
    )


def print_status(console: Console, state: RunState) -> None:
    """Print the status of a run, whether it is running or has ended."""
    heading = _status_heading(state)
    rows = {"progress": progress_line(state) if state.status == "running" else format_step(state)}
    if state.script:
        rows = {"script": state.script} | (rows if state.step else {})
    rows |= {"metrics": format_metrics(state.metrics), "restarts": str(state.restarts or "")}
    rows["best"], rows["tags"] = _describe_best(state), one_line(", ".join(state.tags))
    rows["fault"] = state.faults[-1] if state.faults and state.status != "failed" else ""
    rows["error"] = state.failure["message"] if state.failure and state.status == "failed" else ""
    print_wrapped(console, [heading, *_rows(rows), *map(warning_text, state.warnings)])
    run = shell_path(state.folder)
    if state.status in ("running", "waiting"):
        if state.tasks:
            console.print(task_table(state, _MAX_TASKS))
        print_next_commands(
            console, [(f"dlctl attach {run}", "watch it"), (f"dlctl stop {run}", "")]
        )
    elif state.phase == NEVER_STARTED:
        console.print("There is nothing to resume. Run the same `dlctl train` command again.")
    elif state.status != "succeeded":
        print_next_commands(
            console, [(f"dlctl train --resume {run}", "resume it"), (f"dlctl logs {run}", "")]
        )
    else:
        print_next_commands(console, _commands_to_look_at(state))


def print_end_of_logs(console: Console, state: RunState) -> None:
    """Print the run's status below its output, which says whether more output will come."""
    run = shell_path(state.folder)
    console.print(Text("\n") + _status_heading(state), soft_wrap=True)
    commands = [(f"dlctl status {run}", "see its details")]
    if state.status in ("running", "waiting"):
        commands.insert(0, (f"dlctl logs {run} --follow", "keep printing"))
    print_next_commands(console, commands)


def _status_heading(state: RunState) -> Text:
    detail = "" if state.phase in (state.status, "training") else f" ({state.phase})"
    status = (state.status, f"bold {STATUS_STYLES[state.status]}")
    return Text.assemble(plain(state.folder.name, "bold"), "  ", status, plain(detail))


def _describe_best(state: RunState) -> str:
    best = state.best_result
    return f"{format_metrics(best['metrics'])}, step {best['step']:,}" if best else ""


def _rows(rows: dict[str, str]) -> list[Text]:
    return [plain(f"  {label:<8} {value}") for label, value in rows.items() if value]


def _describe_memory(state: RunState) -> str:
    workers = (task for task in state.tasks.values() if task.role == "worker")
    if not (task := max(workers, key=lambda task: task.peak_bytes or 0, default=None)):
        return ""
    measured = f"{format_size(task.peak_bytes or 0)} at a worker's peak"
    if not task.predicted_bytes:
        return measured
    note = ", not counting the data set" if task.device == "cpu" else ", with CUDA's context"
    return f"{measured}; {format_size(task.predicted_bytes)} predicted{note}"
