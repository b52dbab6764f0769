"""Host ranges, and the `slurm` section of a cluster spec."""

import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlctl import ClusterConfig, SpecError
from dlctl.spec.cluster.host_ranges import expand_range, split_hosts
from dlctl.spec.load.spec_file import load_cluster


def load(tmp_path, text, name="cluster.yaml"):
    (tmp_path / name).write_text(text)
    return ClusterConfig.load(tmp_path / name)


def hosts_of(cluster):
    return list(cluster.jobs["worker"].values())


def test_ranges_work_wherever_hosts_are_written(tmp_path):
    expected = ["gpu08", "gpu08", "gpu09", "gpu09", "gpu10", "gpu10", "gpu12", "gpu12"]
    assert hosts_of(load_cluster(None, "gpu[08-10,12]*2")[0]) == expected
    assert hosts_of(load(tmp_path, "gpu[08-10,12] slots=2\n", "hostfile")) == expected
    assert hosts_of(load(tmp_path, "worker: gpu[08-10,12]*2\n")) == expected
    cluster = load(
        tmp_path,
        "jobs: {worker: ['me@r[1-2]n[1,3].lan:22', '[fd00::1]:22']}\n"
        "hosts: {'r[1-2]n1.lan': {ssh_port: 2}, r2n1.lan: {weight: 3}}",
    )
    ranged = [f"me@r{rack}n{node}.lan:22" for rack in (1, 2) for node in (1, 3)]
    assert hosts_of(cluster) == [*ranged, "[fd00::1]:22"]
    assert [(each.ssh_port, each.weight) for each in cluster.hosts.values()] == [(2, None), (2, 3)]


spans = st.tuples(st.integers(0, 120), st.integers(0, 12), st.integers(1, 3))


@pytest.mark.processes
@pytest.mark.skipif(not shutil.which("scontrol"), reason="needs slurm-client")
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.lists(spans, min_size=1, max_size=3), min_size=1, max_size=3))
def test_ranges_expand_as_in_slurm(tmp_path_factory, hosts):
    conf = tmp_path_factory.mktemp("slurm") / "slurm.conf"
    conf.write_text("ClusterName=none\nSlurmctldHost=localhost\n")
    ranges = [",".join(f"{a:0{width}}-{a + n:0{width}}" for a, n, width in each) for each in hosts]
    text = ",".join(f"{name}[{each}]" for name, each in zip("abc", ranges, strict=False))
    command = [shutil.which("scontrol"), "show", "hostnames", text]
    expected = subprocess.check_output(command, env={"SLURM_CONF": str(conf)}, text=True).split()
    assert [host for each in split_hosts(text) for host in expand_range(each)] == expected


@pytest.mark.parametrize(
    ("hosts", "words"),
    [
        ("gpu[4-1]", "is reversed\n  write 1-4"),
        ("gpu[1-999999999]", "names 999,999,999 hosts"),
        ("a[1-999]b[1-999]c[1-999]", "names 997,002,999 hosts"),
        ("gpu[1-999]*999999", "tasks at most"),
        ("gpu[a-c]", "not numbers"),
        ("gpu[]", "not numbers"),
        ("gpu[1-2", "not an address"),
    ],
)
def test_bad_ranges(hosts, words):
    with pytest.raises(SpecError, match=words):
        load_cluster(None, hosts)


@pytest.mark.parametrize("time", ["4h", "240m", "04:00:00", "0-04:00:00"])
def test_a_spec_with_no_jobs_takes_any_nodes_and_is_stored_without_them(tmp_path, time):
    cluster = load(tmp_path, f"slurm:\n  nodes: 2\n  time: {time}\n  account: 1234\n")
    assert (hosts_of(cluster), cluster.takes_any_nodes) == (["slurm-1", "slurm-2"], True)
    assert cluster.to_data() == {"slurm": {"nodes": 2, "account": "1234", "time": "14400s"}}
    assert ClusterConfig.model_validate(cluster.to_data()) == cluster


def test_an_empty_section_counts_and_a_job_may_still_be_named_slurm(tmp_path):
    empty = load(tmp_path, "slurm:\n")
    assert ClusterConfig.model_validate(empty.to_data()).takes_any_nodes
    assert load(tmp_path, "slurm: [a, b]\n").jobs == {"slurm": {0: "a", 1: "b"}}


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("time: 30", "has no unit"),
        ("time: 30s", "shortest limit"),
        ("nodes: 0", "nodes"),
        ("partiton: a", "did you mean partition"),
        ('partition: "a\\n#SBATCH --qos=x"', "line break"),
        ("options: [-C, a100]", "a100 is not an option"),
        ("options: [--wrap=true]", "cannot be used"),
        ("login: 'hpc:22'", "has a port"),
    ],
)
def test_bad_settings(tmp_path, setting, words):
    with pytest.raises(SpecError, match=words):
        load(tmp_path, f"slurm:\n  {setting}\n")
