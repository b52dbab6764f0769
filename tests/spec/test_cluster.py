import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlctl
from dlctl.spec.base import InvalidValue
from dlctl.spec.cluster.address import Address, TaskName
from dlctl.spec.units import parse_size
from tests.support import ROOT


def load(tmp_path, text):
    (tmp_path / "cluster.yaml").write_text(text)
    return dlctl.ClusterConfig.load(tmp_path / "cluster.yaml")


def test_lists_maps_and_repeats(tmp_path):
    cluster = load(tmp_path, "jobs:\n  worker: [a:1, b*2, c]\n  ps: {7: d, '2': 'e:9'}\n  x: f")
    assert cluster.jobs == {
        "worker": {0: "a:1", 1: "b", 2: "b", 3: "c"},
        "ps": {2: "e:9", 7: "d"},
        "x": {0: "f"},
    }


def test_rank_order_and_training_jobs():
    cluster = dlctl.ClusterConfig(jobs={"ps": ["p"], "worker": {10: "a", 9: "b"}, "chief": ["c"]})
    assert list(map(str, cluster.tasks())) == ["chief:0", "worker:9", "worker:10", "ps:0"]
    assert cluster.training_jobs() == ["chief", "worker"]
    assert dlctl.ClusterConfig(jobs={"trainers": ["a"]}).training_jobs() == ["trainers"]


def test_a_hosts_settings_lie_over_the_defaults(tmp_path):
    cluster = load(
        tmp_path,
        """
        jobs: {worker: [a, bob@b, localhost]}
        defaults: {user: ubuntu, identity_file: keys/lab, variables: {A: 1, B: 2}}
        hosts: {a: {ssh_port: 2200, memory: 2 GiB, variables: {B: true}}}
        """,
    )
    a, b, local = (cluster.settings_for(address) for address in cluster.tasks().values())
    assert (a.user, a.ssh_port, a.memory) == ("ubuntu", 2200, 2 << 30)
    assert a.variables == {"A": "1", "B": "true"}
    assert a.identity_file == str(tmp_path / "keys/lab")
    assert (b.user, b.ssh_port, local.user) == ("bob", None, None)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("jobs:\n  worker: [a:1]\n  ps:\n  - b\n  - A:1", 5, "worker:0 and ps:1 both have"),
        ("jobs:\n  worker: [a:1*2]", 2, "both have the address a:1"),
        ("jobs:\n  worker: [a]\n  worker: [b]", 3, "worker is given twice"),
        ("jobs:\n  worker: {0: a*2, 1: b}", 2, "worker:1 is given twice"),
        ("jobs:\n  worker: {-1: a}", 2, "-1 is not a task number"),
        ("jobs:\n  w: [a]\n  1: [b]", 3, "must start with a letter, not a digit"),
        ("jobs:\n  8gpu: [a]", 2, "not a digit\n  call it job8gpu"),
        ("0: a\n1: b", 1, "task numbers go under a job"),
        ("jobs:\n  chief: [a, b]", 2, "one chief at most"),
        ("jobs:\n  worker: [a:70000]", 2, "port 70000"),
        ("jobs:\n  worker: [a*0]", 2, "no count of tasks"),
        ("jobs:\n  worker: [a*999999999]", 2, "100,000 tasks at most"),
        ("jobs:\n  worker: []", 2, "expected a list of hosts"),
        ("jobs:\n  worker:\n  - a: 2222", 3, "with no space"),
        ("jobs:\n  worker: [-oProxyCommand=x]", 2, "is not an address"),
        ("jobs:\n  worker: [x@a, y@a]", 2, "different users"),
        ("jobs: {worker: [a]}\nhosts:\n  a: {ssh_prot: 1}", 3, "did you mean ssh_port?"),
        ("jobs: {worker: [node0]}\nhosts:\n  node9: {}", 3, "no task runs on node9"),
        ("jobs: {worker: [a]}\ndefaults:\n  memory: lots", 3, "like 24GiB"),
        ("jobs: {worker: [a]}\ndefaults:\n  devices: [cuda:0, cuda:0]", 3, "listed twice"),
        ("jobs: {worker: [a]}\ndefaults:\n  transport: opensh", 3, "did you mean openssh?"),
        ("job: {worker: [a]}", 1, "did you mean jobs?"),
    ],
)
def test_a_wrong_spec_is_named_with_its_line(tmp_path, text, line, words):
    with pytest.raises(dlctl.SpecError) as caught:
        load(tmp_path, text)
    assert caught.value.message.startswith(f"{tmp_path}/cluster.yaml:{line}: ")
    assert words in str(caught.value)
    assert caught.value.others == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("cluster-specs/*")), ids=lambda path: path.name)
def test_the_shipped_specs_load(path):
    assert dlctl.ClusterConfig.load(path).tasks("worker")


def test_server_def_may_leave_out_a_sole_job_and_task():
    assert dlctl.ClusterConfig(jobs={"w": {4: "a:1"}}).server_def().task == TaskName("w", 4)
    cluster = dlctl.ClusterConfig(jobs={"worker": ["a:1", "b:2"], "ps": ["c:3"]})
    assert str(cluster.server_def("ps").address) == "c:3"
    for wrong, words in [
        ((), "job_name is required"),
        (("worker",), "task_index is required"),
        (("wroker", 0), "did you mean worker?"),
        (("worker", 2), "worker has tasks 0, 1"),
    ]:
        with pytest.raises(dlctl.SpecError, match=words):
            cluster.server_def(*wrong)


@pytest.mark.parametrize("text", ["example.com/abc:2222", "127.0.0.1:2222/", "[::]:", "a b", ""])
def test_bad_addresses(text):
    with pytest.raises(InvalidValue):
        Address.parse(text)


@given(
    st.ip_addresses().map(str) | st.from_regex(r"[a-z0-9][a-z0-9.-]*", fullmatch=True),
    st.none() | st.integers(1, 65535),
    st.none() | st.just("ada"),
)
def test_an_address_reads_back(host, port, user):
    assert Address.parse(str(Address(host, port, user))) == Address(host, port, user)


def test_both_ways_to_write_a_task():
    assert (
        TaskName.parse("/job:worker/task:1") == TaskName.parse("worker:1") == TaskName("worker", 1)
    )


@pytest.mark.parametrize(
    ("text", "size"),
    [("24GiB", 24 << 30), ("24 gb", 24 * 10**9), ("1.5G", 3 << 29), (512, 512), ("7 B", 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size
