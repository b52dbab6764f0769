import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlctl import ClusterConfig, ServerDef, SpecError
from dlctl.spec.cluster.readers import read_cluster
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.parse.yaml_io import load_yaml
from dlctl.spec.run.config import RunConfig
from tests.support import PROJECT, ROOT

JOBS = {"chief": {0: "a:2222"}, "worker": {0: "b:2222", 3: "[fd00::1]:2222"}}
TEXT_PROTO = """# printed by protobuf, which leaves zeros out
cluster { job { name: "master" tasks { value: "a:2222" } }
  job < name: 'worker' tasks { value: "b:1" } tasks: { key: 3, value: "[fd00::1]:2222" } > }
default_session_config { device_count { key: "}" value: 1 } }
job_name: "worker" protocol: "grpc" port: 2222
"""
DEFINITION = {"job": [{"name": job, "tasks": tasks} for job, tasks in JOBS.items()]}


def saved(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "cluster.txt"
    path.write_bytes(
        (text if isinstance(text, str) else json.dumps(text, indent=1)).encode(encoding)
    )
    return path


@pytest.mark.parametrize(
    "text",
    [
        *(
            TEXT_PROTO,
            JOBS,
            DEFINITION,
            {"cluster": DEFINITION, "jobName": "worker", "taskIndex": "3"},
        ),
        {"cluster": {"master": ["a:2222"], "worker": JOBS["worker"]}, "environment": "cloud"},
        "chief: a:2222\nworker: {0: 'b:2222', 3: '[fd00::1]:2222'}",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_form_gives_the_same_cluster(tmp_path, text, encoding):
    assert ClusterConfig.load(saved(tmp_path, text, encoding)).jobs == JOBS


def test_a_server_def_keeps_its_task_and_says_what_has_no_effect(tmp_path):
    path = saved(tmp_path, TEXT_PROTO)
    assert str(ServerDef.load(path).task) == "worker:0"
    assert read_cluster(path).warnings == [
        f"{path}: no effect here: protocol, default_session_config"
    ]


def test_a_hostfile_gives_a_worker_for_each_slot(tmp_path):
    text = "# rack 1\r\na slots = 2 max-slots=8\r\n\r\nb:2 # MPICH\r\n"
    text += "c port=2200\r\nd slots=0\r\ne:2222"
    cluster = load_run_file(PROJECT / "run.yaml", cluster=saved(tmp_path, text)).config.cluster
    assert list(cluster.jobs["worker"].values()) == ["a", "a", "b", "b", "c", "e:2222"]
    assert cluster.hosts["c"].ssh_port == 2200


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('job { name: "w" tasks { value: "a" } tasks { value: "b" } }', "w:0 is given twice"),
        ('job { name: "w" tasks { value: "a" } } job { name: "w" }', "job w is given twice"),
        ('job { name: "w" tasks { key: -1 value: "a" } }', "-1 is not a task number"),
        (
            'job {\n taks { value: "a" } }',
            'txt:2: not a ClusterDef or ServerDef: Message type "Job"',
        ),
        (
            'job { name: "w"\n tasks { value: "a/b:1" } }',
            "txt:2: jobs.w.0: 'a/b:1' is not an address",
        ),
        ({"cluster": JOBS, "tsak": {}}, "did you mean task?"),
        ("a slots=2\nb slot=2", "txt:2: slot is not a hostfile's option"),
        ("a slots=two", "slots=two is not a count"),
        ("a slots=2\nb 2", "txt:2: not a hostfile's line"),
        ("job: {worker: [a]}", "did you mean jobs?"),
        ("model: a:b", "is a run file"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, text, words):
    with pytest.raises(SpecError) as caught:
        ClusterConfig.load(saved(tmp_path, text))
    assert words in str(caught.value)


hosts = st.sampled_from(["a", "b.example.com.", "10.0.0.1", "[fd00::1]"])
tasks = st.dictionaries(st.integers(0, 5), hosts, min_size=1)


@given(st.dictionaries(st.sampled_from(["worker", "ps", "job"]), tasks, min_size=1), st.data())
def test_what_is_written_reads_back(tmp_path_factory, jobs, data):
    cluster = ClusterConfig(jobs=jobs)
    task = data.draw(st.sampled_from(list(cluster.tasks())))
    own, folder = cluster.server_def(task.job, task.index), tmp_path_factory.getbasetemp()
    for text in (own.to_pbtxt(), own.to_json(), own.to_tf_config()):
        assert ServerDef.load(saved(folder, text)) == own


def test_the_schemas_take_the_examples_and_refuse_mistakes():
    run, cluster = (model.model_json_schema() for model in (RunConfig, ClusterConfig))
    stored = ROOT / "tests/records/format-1/run.yaml"
    for paths, schema in (
        ([*ROOT.glob("examples/*/*.yaml"), stored], run),
        (ROOT.glob("cluster-specs/*"), cluster),
    ):
        for path in paths:
            jsonschema.validate(json.loads(json.dumps(load_yaml(path.read_text()))), schema)
    fine = {"model": "m:f", "cluster": "a.yaml", "data": {"train": {"paths": "*.npz"}}}
    jsonschema.validate(fine | {"recovery": {"host_timeout": "5s"}}, run)
    for wrong in {"training": {"epoch": 1}}, {"strategy": {"kind": "gossip"}}, {"scheduler": "m:f"}:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(fine | wrong, run)
