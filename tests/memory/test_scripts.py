"""The memory report of a script agrees with the allocator, and changes none of the user's files."""

import shutil

import pytest

import dlctl
from tests.memory.reference_script import true_script_peak
from tests.support import ROOT, command

pytestmark = pytest.mark.processes

LOOP = """
import sys, torch
model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(int(sys.argv[1]))))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.ones(4, 8192)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    {}
"""
LAYER_BYTES = 4 * 8192 * 8193


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/support/scripts", tmp_path / "project"))
    return tmp_path / "project"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "args", "layer"),
    [
        ("plain_loop.py", ["--loaders=0"], "1.linear1"),
        pytest.param("plain_loop.py", ["--fsdp"], "1.linear1", marks=pytest.mark.sharding),
        ("hf_trainer.py", [], "model.layers.1.mlp.up_proj"),
        ("lightning_module.py", [], "net.0"),
    ],
)
def test_the_peak_is_the_allocators(folder, script, args, layer):
    args, before = [*args, "--width=256"], sorted(folder.rglob("*"))
    report = dlctl.memory_report(script, args=args, nproc_per_node=2)
    assert report.peak_bytes == pytest.approx(true_script_peak(folder / script, args), rel=0.03)
    assert sum(report.by_type.values()) == report.peak_bytes
    [row] = [each for each in report.layers if each.name == layer]
    assert row.by_type["updater_state"] == pytest.approx(2 * row.by_type["parameters"], rel=0.01)
    assert sorted(folder.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize("script", ["plain_loop.py", "hf_trainer.py", "lightning_module.py"])
def test_a_script_for_gpus_is_traced_without_one(folder, script):
    report = dlctl.memory_report(script, args=["--width=256", "--gpu"], workers=2, device="cuda")
    weights = 4 * report.parameters
    assert (report.device, report.by_type["parameters"]) == ("cuda", weights)
    # DDP's buckets are on the GPU, and the data set is not.
    assert report.by_type["working_fixed"] == pytest.approx(weights, rel=0.05)


def test_an_endless_script_with_a_huge_model_is_reported_and_refused(folder):
    (folder / "a.py").write_text(LOOP.format("torch.save(model.state_dict(), 'ddp.py')"))
    before = (folder / "ddp.py").read_text()
    outcome = command.dlctl(
        "memory-report", "a.py", "--budget=80GiB", "--json", "--", 400, cwd=folder
    )
    assert (outcome.code, outcome.json["per_example_bytes"]) == (3, None), outcome
    assert outcome.json["peak_bytes"] == pytest.approx(2 * 400 * LAYER_BYTES, rel=0.001)
    with pytest.raises(dlctl.DoesNotFitError, match=r"worker:0 on localhost needs 2\d\d\.\d GiB"):
        dlctl.train("a.py", args=[400], budget="80GiB", run_dir="out")
    assert ((folder / "ddp.py").read_text(), (folder / "out").exists()) == (before, False)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("open(sys.argv[2], 'w')", "a.py:9 would change .*precious, which"),
        ("torch.save(model, sys.argv[2])", "a.py:9 would change .*precious"),
        ("model[0].weight.nonzero()", "a.py:9 calls nonzero, whose result has no shape"),
        ("torch.multiprocessing.spawn(print)", "a.py:9 starts its own ranks"),
        ("print('bad flag', file=sys.stderr); sys.exit(2)", "its last output: bad flag"),
        ("break", "ended after one step"),
    ],
)
def test_what_cannot_be_traced_is_named_with_its_line(folder, line, words):
    (folder / "a.py").write_text(LOOP.format(line))
    (precious := folder.parent / "precious").write_text("weights")
    with pytest.raises(dlctl.DlctlError, match=words):
        dlctl.memory_report("a.py", args=[1, precious])
    assert precious.read_text() == "weights"


def test_every_optimizer_has_its_turn_and_new_files_are_removed(folder):
    (folder / "a.py").write_text(
        "import os, sys, numpy, torch\n"
        "generator, critic = torch.nn.Linear(8192, 8192), torch.nn.Linear(8192, 1)\n"
        "optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, generator)]\n"
        "os.makedirs(sys.argv[1]); torch.save(torch.ones(4, 8192), f'{sys.argv[1]}/data.pt')\n"
        "numpy.save(f'{sys.argv[1]}.npy', critic.weight.detach().numpy())\n"
        "batch = torch.load(f'{sys.argv[1]}/data.pt')\n"
        "for step in range(1, 99):\n"
        "    critic(generator(batch)).sum().backward()\n"
        "    optimizers[step % 6 == 0].step()\n"
    )
    report = dlctl.memory_report("a.py", args=[folder.parent / "new"])
    assert report.by_type["updater_state"] == pytest.approx(2 * LAYER_BYTES, rel=0.001)
    assert list(folder.parent.glob("new*")) == []
