"""Specs that are small on disk and huge once expanded, and large specs that must still be read."""

import json

import pytest

from dlctl import ClusterConfig, ServerDef, SpecError
from dlctl.spec.load.run_file import load_run_file
from tests.support import command

RUN = "model: nets.py:mlp\ndata: {train: sets.py:points}\n"
ARGS = "model:\n factory: nets.py:mlp\n args:\n"
# A reader without its bound needs many times this CPU time or memory, and is killed.
LIMITED = ["sh", "-c", 'ulimit -t 10; ulimit -v 1000000; exec "$@"', "sh"]


def multiplying(first, wrap, indent=""):
    """Twelve anchors, each of which names the one before it ten times."""
    lines = [f"{indent}level0: &level0 {first}"]
    for n in range(1, 12):
        lines.append(f"{indent}level{n}: &level{n} " + wrap % ", ".join([f"*level{n - 1}"] * 10))
    return "\n".join(lines)


def as_json(**settings):
    return json.dumps({"model": "nets.py:mlp"} | settings)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("name", "make", "train_says", "show_says"),
    [
        ("merges.yaml", lambda: RUN + multiplying("{x: 1}", "{<<: [%s]}"), *["level0 is not"] * 2),
        (
            "keys.yaml",
            lambda: RUN + "".join(f"key{n}: 1\n" for n in range(20_000)),
            *["key0 is not a setting"] * 2,
        ),
        ("dotted.toml", lambda: "x." * 100_000 + "x = 1", *["nests deeper than 64"] * 2),
        (
            "jobs.yaml",
            lambda: "jobs:\n" + "".join(f"  job{n}: [gpu*100000]\n" for n in range(300)),
            "is a cluster spec",
            "100,000 tasks at most",
        ),
    ],
)
def test_commands_refuse_within_a_limit_of_cpu_and_memory(
    project, name, make, train_says, show_says
):
    (project / name).write_text(make())
    for arguments, words in (
        (["train", name, "--dry-run"], train_says),
        (["cluster", "show", name], show_says),
    ):
        outcome = command.dlctl(*arguments, cwd=project, prefix=LIMITED)
        assert (outcome.code, words in outcome.stderr) == (2, True), outcome


@pytest.mark.processes
def test_commands_take_10000_tasks_within_that_limit(project):
    (project / "many.yaml").write_text(RUN + "cluster: {jobs: {worker: [gpu*10000]}}")
    plan = ["train", "many.yaml", "--dry-run", "--no-memory-check", "--set=training.device=cuda"]
    outcome = command.dlctl(*plan, cwd=project, prefix=LIMITED)
    assert "worker:9999 on gpu, cuda:9999" in outcome.stdout + outcome.stderr, outcome.code
    table = command.dlctl("cluster", "show", "many.yaml", cwd=project, prefix=LIMITED).stdout
    assert table.splitlines()[-1].split() == ["worker:9999", "9999", "gpu"]


RUN_FILES = {
    "lists.yaml": (lambda: ARGS + multiplying("[1]", "[%s]", "  "), "1,000,000 values"),
    "repeats.yaml": (
        lambda: f"{ARGS}  x: &x {[1] * 300}\n  y: [{'*x,' * 300}]",
        "aliases add more than 30,000 values",
    ),
    "texts.yaml": (
        lambda: f"{ARGS}  x: &x {'x' * 100_000}\n  y: [{'*x,' * 200}]",
        "16,000,000 characters",
    ),
    "merges.yaml": (
        lambda: f"x: &x {dict.fromkeys(range(2000), 1)}\ny: {{<<: [{'*x,' * 600}]}}",
        "<< merges more than",
    ),
    "deep.yaml": (lambda: "x: " + "[" * 1_000_000, "nests deeper|nesting depth"),
    "deep.json": (lambda: "[" * 100_000, "nests deeper"),
    "number.json": (lambda: '{"x": ' + "9" * 5000 + "}", "too many digits"),
    "number.toml": (lambda: "x = " + "9" * 5000, "too many digits"),
    "number.yaml": (lambda: "x: 0x" + "f" * 4000, "too many digits"),
    "size.yaml": (lambda: RUN + f"environment: {{max_project_size: {'9' * 400}G}}", "not a size"),
    "items.toml": (lambda: "x = [" + "1," * 1_000_000 + "]", "too many lines, keys and values"),
    "value.json": (lambda: as_json(loss="x" * 1_000_000), "loss: a value may have 4,096"),
    "settings.json": (lambda: as_json(example=[1] * 200_000), "100,000 settings"),
    "mistakes.json": (lambda: as_json(hooks=["x"] * 10_000), "2,000 mistakes. The first: x does"),
    "tasks.json": (lambda: as_json(cluster={"worker": "gpu*30000"}), "20,000 tasks at most"),
    "file.json": (lambda: as_json(step="x" * 300 + ".py:step"), "does not exist"),
    "nul.json": (lambda: as_json(step="\0.py:step", cluster={"worker": "a"}), "not a usable path"),
    "glob.json": (lambda: as_json(data={"train": {"paths": "*/../" * 30 + "x"}}), "over and over"),
}
CLUSTER_SPECS = {
    "numbered.yaml": (lambda: "worker: {0: a*90000, 100000: b*90000}", "100,000 tasks at most"),
    "address.yaml": (lambda: f"worker: {'a' * 100_000}*100000", "address may have 320"),
    "job.json": (lambda: json.dumps({"j" * 100_000: "a*100000"}), "name may have 320"),
    "defaults.json": (
        lambda: json.dumps(
            {
                "jobs": {"worker": [f"gpu{n}" for n in range(1000)]},
                "defaults": {"variables": {"X": "x" * 100_000}},
            }
        ),
        "too many to give to 1,000 hosts",
    ),
    "jobs.json": (lambda: json.dumps({f"j{n}": "a" for n in range(50_001)}), "50,000 jobs"),
    "slots": (lambda: "a slots=90000\nb slots=90000", "100,000 tasks at most"),
    "quotes.pbtxt": (lambda: '"\\' * 100_000, "a value may have"),
    "tokens.pbtxt": (lambda: "job {}" * 200_000, "too many tokens"),
}


@pytest.mark.parametrize("name", [*RUN_FILES, *CLUSTER_SPECS])
def test_a_refusal_names_the_limit_and_stays_short(project, name):
    make, words = (RUN_FILES | CLUSTER_SPECS)[name]
    (project / name).write_text(make())
    with pytest.raises(SpecError, match=words) as caught:
        (load_run_file if name in RUN_FILES else ClusterConfig.load)(project / name)
    assert len(caught.value.message) < 4000


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"overrides": ["x." * 50_000 + "x=1"]}, "nests deeper"),
        ({"overrides": ["stats=true"] * 5000}, "--set may be given"),
        (
            {"overrides": [f"model.args.x=[&x {'x' * 10_000}, {'*x,' * 1000}]"] * 2},
            "16,000,000 characters",
        ),
        ({"overrides": [f"model.args.x=[&x {[1] * 300}, {'*x,' * 300}]"]}, "aliases add more"),
        ({"hosts": "a*90000,b*90000"}, "100,000 tasks at most"),
    ],
)
def test_flags_have_the_same_limits(project, changes, words):
    with pytest.raises(SpecError, match=words):
        load_run_file(project / "run.yaml", **changes)


def test_tf_config_has_the_same_limits():
    with pytest.raises(SpecError, match="TF_CONFIG nests deeper"):
        ServerDef.from_tf_config('{"cluster": ' + "[" * 100_000)


def test_requirement_files_that_include_each_other_many_times(project):
    for n in range(8):
        (project / f"{n}.txt").write_text(f"-r {n + 1}.txt\n" * 10)
    (project / "8.txt").write_text("six")
    with pytest.raises(SpecError, match="more than 1,000 files"):
        load_run_file(project / "run.yaml", overrides={"environment.requirements": "0.txt"})


def test_large_specs_within_the_limits_are_read(project):
    hosts = "".join(f"  gpu{n}: {{<<: *rack, ssh_port: {n + 1}}}\n" for n in range(1, 3000))
    jobs = f"jobs: {{worker: [{', '.join(f'gpu{n}:2222' for n in range(3000))}]}}"
    (project / "big.yaml").write_text(f"{jobs}\nhosts:\n  gpu0: &rack {{user: ada}}\n{hosts}")
    args = {"prompt": "x" * 1_000_000, "weights": [0.5] * 150_000}
    run = as_json(model={"factory": "nets.py:mlp", "args": args}, cluster="big.yaml")
    (project / "run.json").write_text(run)
    config = load_run_file(project / "run.json").config
    assert config.model.args == args
    last = config.cluster.hosts["gpu2999"]
    assert (last.user, last.ssh_port) == ("ada", 3000)
