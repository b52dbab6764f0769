import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlctl.errors import SpecError
from dlctl.spec.limits import SizeCounter
from dlctl.spec.load.references import named_paths
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.parse.yaml_reader import parse_yaml
from dlctl.spec.run.config import RunConfig
from tests.support import PROJECT

BASE = "model: nets.py:mlp\ndata: {train: sets.py:points}\n"


@pytest.fixture
def load(project, monkeypatch):
    monkeypatch.chdir(project)

    def load(text=BASE, name="run.yaml", **options):
        (project / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_run_file(name, **options)

    return load


def test_defaults(load):
    data = load().config.to_data()
    assert (data["name"], data["format"]) == ("project", 1)
    assert data["cluster"] == {"jobs": {"worker": {0: "localhost"}}}
    assert data["loss"] == "torch.nn:CrossEntropyLoss"
    assert data["optimizer"] == {"factory": "torch.optim:AdamW", "args": {"lr": 0.001}}
    assert (data["training"]["batch_size"], data["data"]["shuffle"]) == (32, True)


def test_yaml_json_and_toml_agree(load):
    settings = {"model": "nets.py:mlp", "optimizer": {"args": {"lr": 0.0003}}}
    as_yaml = load("model: nets.py:mlp\noptimizer: {args: {lr: 3e-4}}\ntraining:\n").config
    assert as_yaml.optimizer.args == {"lr": 0.0003}
    assert load(json.dumps(settings, indent="\t"), "run.json").config == as_yaml
    assert load('model = "nets.py:mlp"\n[optimizer.args]\nlr = 3e-4', "run.toml").config == as_yaml


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding):
    text = BASE + "name: café\ntraining: {precision: BF16}\n"
    config = load(text.replace("\n", "\r\n").encode(encoding)).config
    assert (config.name, config.training.precision) == ("café", "bf16")


@pytest.mark.parametrize(
    ("extra", "line", "words"),
    [
        ("training:\n  epoch: 3", 4, "training.epoch is not a setting\n  did you mean epochs?"),
        ("batch_size: 3", 3, "did you mean training.batch_size?"),
        ("training:\n  epochs: 2\n  batch_size: many", 5, 'expected a whole number, not "many"'),
        ("training: {epochs: 0}", 3, "greater than or equal to 1"),
        ("training: {epochs: true}", 3, "not true"),
        ("training: {clip_norm: .nan}", 3, "finite"),
        ("training: {precision: bf61}", 3, "did you mean bf16?"),
        ("training: 5", 3, "expected a mapping"),
        ("hooks:\n- nets.py:mlp\n- nets.py:mpl", 5, "did you mean mlp?"),
        ("step: net.py:plain_step", 3, "did you mean nets.py?"),
        ("step: ../outside.py:step", 3, "not inside the project"),
        ("loss: torch.nn.MSELoss", 3, "did you mean torch.nn:MSELoss?"),
        ("step: nets.py:plain_step\nloss: torch.nn:MSELoss", 4, "step replaces it"),
        ("metrics: {gaps: nets.py:padding}", 3, "no effect without data.eval"),
        ("scheduler: nets.py:decay", 3, "scheduler.interval is required"),
        ("example:\n- {shape: [3], dtype: flaot32}", 4, "did you mean float32?"),
        ("example:\n  x: {shape: [-1]}", 4, "{max: 512}"),
        ("name: a/b", 3, "cannot name a run"),
        ("format: 2", 3, "upgrade dlctl"),
        ("environment: {variables: {A-B: 1}}", 3, "not a variable's name"),
        ("cluster: nowhere.yaml", 3, "nowhere.yaml does not exist"),
        ("cluster:\n  jobs:\n    worker: [a:0]", 5, "cluster.jobs.worker[0]: port 0"),
        ("model: nets.py:lazy", 3, "model is given twice"),
        ("training:\n\tepochs: 1", 4, "not tabs"),
        ("cache:\n  layers: {*.x: none}", 4, "in quotes"),
        ("environment: {requirements: a.txt}", 3, "the project has no file a.txt"),
        ("environment: {requirements: [scipy=1.11]}", 3, "'scipy=1.11' is not a requirement"),
        ("environment: {requirements: [../lib]}", 3, "is not inside the project"),
        ("stats:\xa0true\nname: a", 4, "line 3 has a no-break space"),
        ("checkpoint: {every: often}", 3, "often is not a duration"),
        ("checkpoint: {every: 1.5}", 3, "1.5 is not how often"),
        ("checkpoint: {best: {metric: eval_loss, mode: min}}", 3, "no effect without data.eval"),
        ("recovery: {host_timeout: 5 parsecs}", 3, "is not a duration"),
        ("recovery: {host_timeout: 10ms}", 3, "greater than or equal to 1"),
        ("strategy: {averaging_frequency: 2}", 3, "belongs to parameter-averaging"),
        ("strategy: {kind: parameter-averaging, mode: sync}", 3, "belongs to parameter-server"),
        ("strategy: {kind: parameter-server, backup_workers: 1}", 3, "no effect in async"),
        (
            "strategy: {kind: parameter-server, mode: sync, max_staleness: 1}",
            3,
            "no effect in sync",
        ),
        ("strategy: {averaging_frequncy: 2}", 3, "did you mean averaging_frequency?"),
    ],
)
def test_a_mistake_is_named_with_file_line_and_remedy(load, extra, line, words):
    with pytest.raises(SpecError) as caught:
        load(BASE + extra)
    assert caught.value.message.startswith(f"run.yaml:{line}: ")
    assert words in str(caught.value)
    assert caught.value.others == []


@pytest.mark.parametrize(
    ("name", "text", "start"),
    [
        ("run.json", '{"model": "nets.py:mlp",\n "training": {\n  "epoch": 1}}', "run.json:3: "),
        ("run.json", '{"model": "nets.py:mlp",\n}', "run.json:"),
        ("run.json", '{"model": "nets.py:mlp",\n"model": 1}', "run.json:2: model is given twice"),
        ("run.toml", 'model = "nets.py:mlp"\n\n[training]\nepoch = 1', "run.toml:4: "),
        ("run.toml", "model = nets", "run.toml:1: not valid TOML"),
        ("run.yaml", "# nothing\n", "run.yaml is empty"),
        ("run.yaml", "- a\n", "run.yaml:1: expected a mapping"),
        ("run.yaml", "jobs: {worker: [a]}", "run.yaml is a cluster spec"),
        ("run.yaml", b"name: a\nname: caf\xe9", "run.yaml:2: not UTF-8"),
        ("run.yaml", "a: &a [*a]", "run.yaml nests deeper"),
        ("run.yaml", "a: " + "[" * 3000, "run.yaml"),
    ],
)
def test_unreadable_files(load, name, text, start):
    with pytest.raises(SpecError) as caught:
        load(text, name)
    assert caught.value.message.startswith(start)


@pytest.mark.parametrize(
    "code",
    [
        "def prepare():\n    global build\n    build = list\nprepare()",
        "from nets import *",
        "globals()['build'] = list",
        "locals()['build'] = list",
        "vars().update(build=list)",
        "import sys\nsys.modules[__name__].build = list",
        "import late\nlate.__dict__.update(build=list)",
        "[build := each for each in [list]]",
        pytest.param("build = list\nlong = " + "1 + " * 400 + "1", id="deep"),
        "def __getattr__(name):\n    return list",
    ],
)
def test_a_name_that_only_running_the_file_binds_is_not_refused(load, project, code):
    (project / "late.py").write_text(code)
    assert load("model: late.py:build").config.model.factory == "late.py:build"


def test_a_global_statement_vouches_only_for_its_own_names(load, project):
    (project / "late.py").write_text("def prepare():\n    global build\n    build = list")
    with pytest.raises(SpecError, match="did you mean build"):
        load("model: late.py:biuld")


def test_all_mistakes_come_at_once(load):
    with pytest.raises(SpecError) as caught:
        load(BASE + "cluster: {jobs: {worker: [a:0]}}\ntraining: {epoch: 1, seed: -1}")
    assert len(caught.value.others) == 2


def test_set(load):
    config = load(
        BASE + "hooks: [watchers.py:At]",
        overrides=[
            "model.args.hidden=3",
            "optimizer.args.lr=1e-2",
            "cache.layers.blocks.*.mlp=none",
            "hooks.0.args.do=a=b",
            "cluster.hosts.gpu.lab.org.ssh_port=2200",
        ],
        hosts="gpu.lab.org, b,b",
    ).config
    assert (config.model.factory, config.model.args) == ("nets.py:mlp", {"hidden": 3})
    assert (config.optimizer.factory, config.optimizer.args) == ("torch.optim:AdamW", {"lr": 0.01})
    assert config.cache.layers == {"blocks.*.mlp": "none"}
    assert config.hooks[0].args == {"do": "a=b"}
    assert config.cluster.jobs == {"worker": {0: "gpu.lab.org", 1: "b", 2: "b"}}
    assert config.cluster.hosts["gpu.lab.org"].ssh_port == 2200


def test_set_changes_neither_an_alias_nor_the_callers_values(load):
    text = "model: nets.py:mlp\ndata: {train: &a {factory: sets.py:points}, eval: *a}"
    args = {"count": 1}
    overrides = {"data.eval.args": args, "data.eval.args.seed": 2}
    assert load(text, overrides=overrides).config.data.train.args == {}
    assert args == {"count": 1}


@pytest.mark.parametrize(
    ("override", "start"),
    [
        ("training.epoch=1", "--set training.epoch=1: training.epoch is not a setting"),
        ("trainig.epochs=1", "--set trainig.epochs=1: trainig is not a setting"),
        ("training.epochs", "--set training.epochs has no value"),
        ("training.epochs=[", "--set training.epochs=[: not valid YAML"),
        ("training..epochs=1", "--set training..epochs: not a key"),
    ],
)
def test_a_wrong_set_is_blamed_and_not_the_file(load, override, start):
    with pytest.raises(SpecError) as caught:
        load(overrides=[override])
    assert caught.value.message.startswith(start)


def test_cluster_paths_and_precedence(load, project, monkeypatch, tmp_path):
    (project / "own.yaml").write_text("jobs: {worker: [own]}")
    (tmp_path / "given.yaml").write_text("jobs: {worker: [given]}")
    load(BASE + "cluster: own.yaml")
    monkeypatch.chdir(tmp_path)

    def host(**options):
        return load_run_file("project/run.yaml", **options).config.cluster.jobs["worker"][0]

    assert (host(), host(cluster="given.yaml"), host(hosts=["x"])) == ("own", "given", "x")
    with pytest.raises(SpecError, match="keep one"):
        host(cluster="given.yaml", hosts="x")


def test_forwarded_values_reach_tasks_but_not_the_stored_file(load, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    run = load(BASE + "environment: {variables: {A: 1, B: 1}}", env=["TOKEN", "B=x=y"])
    assert run.variables() == {"A": "1", "B": "x=y", "TOKEN": "hunter2"}
    assert "hunter2" not in run.config.to_yaml()
    monkeypatch.delenv("TOKEN")
    with pytest.raises(SpecError, match="--env TOKEN: TOKEN is to be forwarded"):
        run.variables()


def test_named_paths(load, project):
    (project / "pack").mkdir()
    for name in ("pack/__init__.py", "pack/losses.py", "words.txt"):
        (project / name).touch()
    args = {"paths": ["./words.txt", "..", ".", "/etc/passwd", "absent"]}
    run = load(overrides={"loss": "pack.losses:mine", "model.args": args})
    assert named_paths(run.config, project) == {
        *("nets.py", "sets.py", "words.txt", "pack/__init__.py", "pack/losses.py")
    }


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


@pytest.mark.slow
@given(values)
def test_a_stored_run_file_reads_back_the_same(value):
    changes = {
        "model.args.value": value,
        "step": {"factory": "nets.py:plain_step"},
        "data.collate": "sets.py:pad",
        "example": {"shape": {"shape": [2, {"max": 9}], "dtype": "long"}},
    }
    config = load_run_file(PROJECT / "run.yaml", overrides=changes).config
    assert RunConfig.from_yaml(config.to_yaml()) == config


KEYS = [*RunConfig.model_fields, "data.train", "training.threads", "cluster.jobs", "cluster.hosts"]


@given(st.sampled_from([*KEYS, "cluster.jobs.worker", "cluster.defaults.devices"]), values)
def test_no_value_gives_anything_but_a_config_or_a_spec_error(key, value):
    try:
        assert load_run_file(PROJECT / "run.yaml", overrides={key: value}).config.model.factory
    except SpecError as error:
        assert error.message


@given(st.text("ab1 :-[]{},&*!?|>'\"#%\n\t.<=", max_size=25))
def test_no_text_gives_anything_but_values_or_a_spec_error(text):
    try:
        json.dumps(SizeCounter().copy(parse_yaml(text, "x"), "x"))
    except SpecError as error:
        assert error.message.startswith("x")
