"""Tests `dlctl runs`, `latest` and `dlctl compare`, on runs that were really trained."""

import os
import shlex
import shutil

import pytest

import dlctl
from tests.support import PROJECT, ROOT, command
from tests.support.terminal import Terminal

pytestmark = pytest.mark.processes

TAG = "<script>document.title='x'</script> [red]\x1b[2J"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, isolated_environment):
    project = shutil.copytree(PROJECT, tmp_path_factory.mktemp("runs") / "project")
    shutil.copytree(ROOT / "tests/records/format-1", project / "runs/old")
    common = {
        "data.eval": "sets.py:points",
        "checkpoint.best": {"metric": "eval_loss", "mode": "min"},
    }
    for name, lr, tags in ("fast", 0.2, ["a", "b"]), ("<b>slow", 0.01, ["a", TAG]):
        settings = common | {"optimizer.args.lr": lr, "tags": tags}
        dlctl.train(
            project / "run.yaml",
            run_dir=project / "runs" / name,
            overrides=settings,
            memory_check=False,
        )
        (project / "nets.py").write_text(f"{(project / 'nets.py').read_text()}\n# edited")
    return project


def names(folder, *flags):
    listed = command.dlctl("runs", "--json", *flags, cwd=folder).json
    return [run["run_dir"].rpartition("/")[2] for run in listed]


def test_runs_are_filtered_and_sorted(folder):
    assert names(folder) == ["old", "fast", "<b>slow"]
    assert names(folder, "--tag=a", "--tag=b") == ["fast"]
    assert names(folder, "--status=failed") == []
    assert names(folder, "--tag=a", "--status=succeeded", "--sort=best.eval_loss") == [
        "fast",
        "<b>slow",
    ]
    assert names(folder, "--tag=a", "--sort=eval_loss", "--mode=max") == ["<b>slow", "fast"]
    table = command.dlctl("runs", cwd=folder).stdout
    assert "[red]\\x1b[2J" in table and len(table.splitlines()) == 4
    wrong = command.dlctl("runs", "--sort=eval_los", cwd=folder)
    assert (wrong.code, "did you mean eval_loss" in wrong.stderr) == (2, True)
    assert command.dlctl("runs", "--status=done", cwd=folder).code == 2


def test_a_narrow_terminal_gets_each_name_on_its_own_line(folder):
    terminal = Terminal([*command.DLCTL, "runs", "--tag=a"], folder, dict(os.environ))
    assert terminal.finish() == 0
    assert {"fast", "<b>slow"} <= {line.rstrip() for line in terminal.screen.splitlines()}


@pytest.mark.parametrize(
    ("flags", "first_two"),
    [([], ["runs/<b>slow", "runs/fast"]), (["--sort=eval_loss"], ["runs/fast", "runs/<b>slow"])],
)
def test_a_terminal_gets_commands_for_the_latest_runs_or_the_best(folder, flags, first_two):
    terminal = Terminal([*command.DLCTL, "runs", "--tag=a", *flags], folder, dict(os.environ))
    assert terminal.finish() == 0
    lines = terminal.screen.partition("next:")[2].strip().splitlines()
    status, compare = (shlex.split(line, comments=True) for line in lines)
    assert (status, compare) == (
        ["dlctl", "status", first_two[0]],
        ["dlctl", "compare", *first_two],
    )


def test_a_listed_run_is_what_status_gives(folder):
    for run in command.dlctl("runs", "--json", cwd=folder).json:
        assert run == command.dlctl("status", run["run_dir"], "--json", cwd=folder).json


def test_latest_is_the_last_run_that_was_started_unless_a_run_has_that_name(folder, tmp_path):
    def found(cwd):
        return command.dlctl("status", "latest", "--json", cwd=cwd)

    assert found(folder).json["run_dir"].endswith("<b>slow")
    assert (found(tmp_path).code, "no run under runs/" in found(tmp_path).stderr) == (2, True)
    shutil.copytree(folder / "runs/old", tmp_path / "runs/latest")
    shutil.copytree(folder / "runs/fast", tmp_path / "runs/newer")
    assert found(tmp_path).json["run_dir"].endswith("latest")


def test_only_what_differs_is_compared(folder):
    found = command.dlctl("compare", "fast", "latest", "--json", cwd=folder).json
    assert found["settings"] == {"optimizer.args.lr": [0.2, 0.01]}
    assert (found["code_differs"], found["changed_files"]) == (True, ["nets.py"])
    assert all(run["examples_per_second"] > 0 < run["peak_bytes"] for run in found["runs"])
    text = command.dlctl("compare", "fast", "latest", cwd=folder).stdout
    assert f"{found['runs'][0]['best']['value']:.4g}" in text and "\x1b" not in text
    assert "batch_size" not in text and "the code differs: nets.py" in text
    assert command.dlctl("compare", "old", "fast", cwd=folder).code == 0
    for wrong in ["fast"], ["fast", "runs/fast"], ["fast", "old", "--html=nowhere/a.html"]:
        assert command.dlctl("compare", *wrong, cwd=folder).code == 2


def test_the_page_overlays_the_curves_in_a_browser(folder, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    path = tmp_path / "compare.html"
    assert command.dlctl("compare", "fast", "latest", f"--html={path}", cwd=folder).code == 0
    assert "\x1b" not in path.read_text()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert (requests, page.title()) == ([path.as_uri()], "2 runs compared")
        assert page.locator("script, b").count() == 0
        assert "<script>" in page.inner_text("body") and "<b>slow" in page.inner_text(".legend")
        lines = page.locator("svg[aria-label=eval_loss] polyline").all()
        colours = [each.get_attribute("stroke") for each in lines]
        swatches = [
            each.get_attribute("stroke") for each in page.locator("p.legend polyline").all()
        ]
        assert colours == swatches and len(set(colours)) == 2
        fast, slow = (each.bounding_box() for each in lines)
        assert fast["width"] == pytest.approx(slow["width"], abs=2) and fast["width"] > 100
        assert fast["y"] + fast["height"] > slow["y"] + slow["height"], "the lower loss is lower"
        assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
