"""A run in a few lines: its plan, how it stands or its result, and what to type next."""

from __future__ import annotations

import shlex
from pathlib import Path

from rich.console import Console
from rich.text import Text

from dlctl.cli.live_view import task_table
from dlctl.cli.output import plain, print_next, print_warning, typed, warning_text
from dlctl.cli.phrases import STATUS_STYLES, figures, memory_line, position, progress_line, speed
from dlctl.launch.run import Plan
from dlctl.launch.standing import NEVER_BEGAN
from dlctl.records.folder import RunFolder
from dlctl.records.paths import shortest
from dlctl.records.state import RunState
from dlctl.spec.address import LOCALHOST
from dlctl.spec.roles import AnyConfig, nproc_of, run_hosts
from dlctl.spec.script import ScriptConfig
from dlctl.spec.units import counted, format_duration, format_size

_MOST_TASKS = 40
_UNCHECKED = "not checked; scripts get no memory check"


def print_plan(console: Console, plan: Plan) -> None:
    result, config = plan.result(), plan.verdict.config
    settings = run_hosts(config)
    chooses = isinstance(config, ScriptConfig) or config.training.device == "auto"
    lines = [f"{config.name}: {_work_of(config, len(plan.placement.workers))}"]
    for task in plan.placement.tasks:
        is_unknown = plan.placement.hosts[task.host].gpus is None
        found_later = is_unknown and chooses
        may_have_gpu = task.device == "cpu" and task.role != "ps"
        device = "a GPU if it has one" if found_later and may_have_gpu else task.device
        is_uncounted = is_unknown and nproc_of(config) == "gpu" and not settings[task.host].devices
        if is_uncounted and task.role == "worker":
            device = "and one more for each further GPU"
        lines.append(f"  {task.name} on {task.host}, {device}")
    files = plan.selection.files
    lines.append(f"ships {counted(len(files), 'file') if files else 'the saved code'}")
    left_out = list(plan.selection.left_out.items())
    lines += [f"  not {name}: {reason}" for name, reason in left_out[:10]]
    lines += [f"  and {len(left_out) - 10} more left out"] if left_out[10:] else []
    lines += [memory_line(result.memory)] if result.memory else []
    lines += [f"memory: {_UNCHECKED}"] if isinstance(config, ScriptConfig) else []
    console.print(plain("\n".join(lines)), soft_wrap=True)
    for warning in result.warnings:
        print_warning(warning)
    console.print("Nothing was started. To train, run the same command without --dry-run.")


def _work_of(config: AnyConfig, workers: int) -> str:
    if isinstance(config, ScriptConfig):
        each = ", once for each GPU" if config.script.nproc_per_node == "gpu" else ""
        return shlex.join(["python", *config.script.command]) + each
    training = config.training
    length = (
        counted(training.steps, "step") if training.steps else counted(training.epochs, "epoch")
    )
    together = 1 if config.strategy.is_async else workers
    per_step = counted(together * training.batch_size * training.accumulate, "example")
    if training.nproc_per_node == "gpu":
        each = counted(training.batch_size * training.accumulate, "example")
        return f"{config.strategy.kind} for {length}, a worker on each GPU with {each} a step"
    return f"{config.strategy.kind} for {length}, {per_step} a step"


def _print_script_ending(console: Console, state: RunState) -> None:
    folder, hosts = RunFolder(state.folder), {task.host for task in state.tasks.values()}
    took = format_duration(state.latest - state.launched)
    where = f"{counted(len(state.tasks), 'task')} on {counted(len(hosts), 'host')}"
    heading = Text.assemble(("succeeded", "bold green"), plain(f" in {took}: {where}"))
    rows = {"memory": _UNCHECKED, "restarts": str(state.restarts or "")}
    rows["outputs"] = shortest(folder.outputs) if folder.outputs.exists() else ""
    rows["logs"] = shortest(folder.logs)
    console.print(Text("\n").join([Text(), heading, *_rows(rows)]), soft_wrap=True)


def print_ending(console: Console, state: RunState, run_file: Path | None = None) -> None:
    if state.script:
        _print_script_ending(console, state)
        return
    folder = RunFolder(state.folder)
    seconds = state.training_seconds
    rate = speed(state.trained_examples / seconds if seconds else None)
    took = format_duration(state.latest - state.launched)
    work = f"{counted(state.step, 'step')}, {counted(state.examples, 'example')}, {rate}"
    rows = {"metrics": figures(state.metrics), "memory": _memory(state)}
    rows["restarts"] = str(state.restarts or "")
    rows["model"] = shortest(folder.model)
    if state.best:
        rows["best"] = f"{shortest(folder.best)} ({_best(state)})"
    rows["outputs"] = shortest(folder.outputs) if folder.outputs.exists() else ""
    rows["report"] = shortest(folder.report)
    heading = Text.assemble(("succeeded", "bold green"), f" in {took}: {work}")
    lines = _rows(rows)
    if advice := state.advice:
        lines += [Text(), plain("\n  ".join(advice), "yellow")]
    console.print(Text("\n").join([Text(), heading, *lines]), soft_wrap=True)

    training = state.settings.get("training", {"epochs": state.total_epochs or 1})
    unit = "steps" if training.get("steps") else "epochs"
    longer = f"dlctl train --resume {typed(folder.path)} --set training.{unit}={2 * training[unit]}"
    commands = [(f"dlctl serve {typed(folder.path)}", "answer requests"), (longer, "train on")]
    if state.best and state.best["step"] != state.step:
        score = figures({state.best["metric"]: state.best["value"]})
        commands.insert(0, (f"{commands[0][0]} --weights best", f"answer requests, at {score}"))
        commands[1] = commands[1][0], "the same, with the last weights"
    if run_file and all(task.host == LOCALHOST for task in state.tasks.values()):
        commands.append((f"dlctl train {typed(run_file)} --hosts HOST1,HOST2", "on your machines"))
    if run_file:
        commands.append((f"dlctl memory-report {typed(run_file)}", "what else would fit"))
    if folder.tensorboard.exists():
        commands.append((f"tensorboard --logdir {typed(folder.tensorboard)}", ""))
    print_next(console, commands)


def print_detached(console: Console, state: RunState) -> None:
    run = typed(state.folder)
    console.print(plain(f"{run} is running, and goes on without this terminal"), soft_wrap=True)
    purposes = {"attach": "watch it", "status": "see how it stands", "stop": "save and end it"}
    print_next(console, [(f"dlctl {verb} {run}", purpose) for verb, purpose in purposes.items()])


def print_standing(console: Console, state: RunState) -> None:
    detail = "" if state.phase in (state.status, "training") else f" ({state.phase})"
    status = (state.status, f"bold {STATUS_STYLES[state.status]}")
    heading = Text.assemble(plain(state.folder.name, "bold"), "  ", status, plain(detail))
    rows = {"progress": progress_line(state) if state.status == "running" else position(state)}
    rows = {"script": state.script} if state.script else rows
    rows |= {"metrics": figures(state.metrics), "restarts": str(state.restarts or "")}
    rows["best"] = _best(state)
    rows["fault"] = state.faults[-1] if state.faults and state.status != "failed" else ""
    rows["error"] = state.failure["message"] if state.failure and state.status == "failed" else ""
    console.print(Text("\n").join([heading, *_rows(rows)]), soft_wrap=True)
    for warning in state.warnings:
        console.print(warning_text(warning), soft_wrap=True)
    run = typed(state.folder)
    if state.status in ("running", "waiting"):
        console.print(task_table(state, _MOST_TASKS))
        print_next(console, [(f"dlctl attach {run}", "watch it"), (f"dlctl stop {run}", "")])
    elif state.phase == NEVER_BEGAN:
        console.print("There is nothing to resume. Run the same `dlctl train` command again.")
    elif state.status != "succeeded":
        print_next(console, [(f"dlctl train --resume {run}", "go on"), (f"dlctl logs {run}", "")])


def _best(state: RunState) -> str:
    best = state.best_result
    return f"{figures(best['metrics'])}, step {best['step']:,}" if best else ""


def _rows(rows: dict[str, str]) -> list[Text]:
    return [plain(f"  {label:<8} {value}") for label, value in rows.items() if value]


def _memory(state: RunState) -> str:
    workers = (task for task in state.tasks.values() if task.role == "worker")
    if not (task := max(workers, key=lambda task: task.peak_bytes or 0, default=None)):
        return ""
    measured = f"{format_size(task.peak_bytes or 0)} at a worker's peak"
    if not task.predicted_bytes:
        return measured
    aside = ", data set aside" if task.device == "cpu" else ", with CUDA's context"
    return f"{measured}; {format_size(task.predicted_bytes)} predicted{aside}"
