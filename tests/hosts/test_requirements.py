import os
import subprocess
import venv

import pytest
import uv

from dlctl.agent import installers
from dlctl.hosts.outfit import Outfit
from dlctl.spec.environment import EnvironmentSettings, Packages
from tests.support.wheels import write_wheel

FACTS = {"packages": {"numpy": "2.4.6", "a-b": "1.0"}, "markers": {"python_version": "3.10"}}


@pytest.mark.parametrize(
    ("text", "lacking", "shipped"),
    [
        ("numpy>=2 # new\nA_b\nold; python_version < '3'", [], set()),
        ("numpy\n-c sub/c.txt", ["numpy<1"], {"sub/c.txt"}),
        ("-r sub/more.txt", ["six"], set()),
        ("./sub/x.whl ; python_version>'3'", ["./sub/x.whl ; python_version>'3'"], {"sub/x.whl"}),
        ("-e file:.", ["././."], {"."}),
    ],
)
def test_what_a_requirements_file_asks_for(tmp_path, text, lacking, shipped):
    (tmp_path / "sub").mkdir()
    files = {
        "r.txt": text,
        "sub/c.txt": "numpy<1\nunused==1",
        "sub/more.txt": "six",
        "sub/x.whl": "",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    packages = Packages(EnvironmentSettings(requirements="r.txt"), tmp_path)
    assert Outfit(requirements=packages.lines).lacking_requirements(FACTS) == lacking
    assert packages.local == shipped


def test_uv_is_used_with_its_own_settings_and_leaves_torch_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(installers, "_PIP_FILES", ())
    write_wheel(tmp_path / "index", "greeting", "1.0", {"greeting.py": ""}, ["torch"])
    venv.create(environment := tmp_path / "my env")
    (listed := tmp_path / "wanted.txt").write_text("greeting")
    variables = {"PATH": os.path.dirname(uv.find_uv_bin()), "HOME": str(tmp_path)}
    variables |= {"UV_FIND_LINKS": str(tmp_path / "index"), "UV_OFFLINE": "1"}
    command = installers.command(environment, listed, "2.13.0", None, variables)
    subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    [record] = environment.glob("lib/*/*/*.dist-info")
    assert (record.name, (record / "INSTALLER").read_text()) == ("greeting-1.0.dist-info", "uv")
