"""The choice of GPUs for `--gpus`, and the claims by which runs see each other."""

import itertools
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlctl.agent.claim_files import ClaimFile, read_claims
from dlctl.errors import SpecError
from dlctl.launch.gpu_queue.request import GpuRequest, choose_gpus

CLAIM = {
    "id": "a",
    "kind": "queued",
    "name": "n",
    "holds": [],
    "wants": ["g"],
    "since": 1,
    "needs": "",
}


@given(st.lists(st.integers(0, 8), max_size=6), st.integers(1, 20), st.booleans())
def test_the_fewest_hosts_are_chosen(sizes, count, evenly):
    free = {f"h{n}": [f"cuda:{gpu}" for gpu in range(size)] for n, size in enumerate(sizes)}

    def will_do(some):
        if evenly:
            return count % len(some) == 0 and min(some) >= count // len(some)
        return sum(some) >= count

    subsets = (each for n in range(len(sizes)) for each in itertools.combinations(sizes, n + 1))
    fewest = next((len(each) for each in subsets if will_do(each)), None)
    chosen = choose_gpus(free, count, evenly=evenly)
    assert (chosen and len(chosen)) == fewest
    if chosen:
        assert sum(map(len, chosen.values())) == count
        assert all(set(gpus) <= set(free[host]) for host, gpus in chosen.items())
        assert not evenly or len(set(map(len, chosen.values()))) == 1


def test_a_small_run_leaves_a_whole_host_alone():
    assert choose_gpus({"a": ["0", "1", "2"], "b": ["5"]}, 1) == {"b": ["5"]}


@pytest.mark.parametrize(("gpus", "wait"), [(0, None), (-1, "1s"), (1, "soon"), (None, "-5s")])
def test_a_wrong_request_is_refused(gpus, wait):
    with pytest.raises(SpecError, match=r"--gpus|--wait"):
        GpuRequest.parse(gpus, wait)


@pytest.mark.parametrize("wrong", [{"since": "x"}, {"since": float("nan")}, {"holds": 7}])
def test_only_whole_claims_of_living_processes_count(tmp_path, wrong):
    good, bad = ClaimFile(tmp_path), ClaimFile(tmp_path)
    good.publish(CLAIM)
    [path] = tmp_path.iterdir()
    bad.publish(CLAIM | wrong)
    (dead := tmp_path / "dlctl-claim-dead.json").write_text(json.dumps(CLAIM))
    os.mkfifo(tmp_path / "dlctl-claim-pipe.json")
    (tmp_path / "dlctl-claim-link.json").symlink_to(path)
    assert [claim["wants"] for claim in read_claims(tmp_path)] == [["g"]]
    assert not dead.exists()
    os.utime(path, (0, 0))
    assert [claim["wants"] for claim in read_claims(tmp_path)] == [[]]
    good.withdraw()
    bad.withdraw()
    assert read_claims(tmp_path) == []
