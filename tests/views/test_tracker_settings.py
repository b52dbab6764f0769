"""A tracker, which other people read, gets a run's settings without its secrets."""

from dlctl.records.folder import RunFolder
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import ScriptConfig
from dlctl.views.trackers.sender import public_settings


def test_variables_logins_and_the_passwords_of_package_indexes_are_left_out(tmp_path):
    environment = {
        "variables": {"TOKEN": "hunter22"},
        "requirements": ["scipy>=1.11", "--extra-index-url https://me:hunter22@example.com"],
    }
    cluster = {"jobs": {"worker": ["a"]}, "defaults": {"user": "hunter22"}}
    folder = RunFolder(tmp_path)
    folder.write_run_file(
        RunConfig(model="m:f", environment=environment, cluster=cluster).to_yaml()
    )
    settings = public_settings(folder)
    assert "hunter22" not in str(settings)
    assert settings["environment.requirements"] == [
        "scipy>=1.11",
        "--extra-index-url https://***@example.com",
    ]


def test_a_scripts_secret_arguments_are_masked(tmp_path):
    arguments = ["--hf-token", "hunter22", "--password=hunter22", "--lr", "0.1"]
    folder = RunFolder(tmp_path)
    folder.write_run_file(ScriptConfig(script={"path": "a.py", "args": arguments}).to_yaml())
    expected = ["--hf-token", "***", "--password=***", "--lr", "0.1"]
    assert public_settings(folder)["script.args"] == expected
