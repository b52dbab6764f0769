"""Which of a requirements file's packages a host lacks, and which files it names."""

import pytest

from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.spec.run.environment import EnvironmentSettings, RequirementsFile

FACTS = {"packages": {"numpy": "2.4.6", "a-b": "1.0"}, "markers": {"python_version": "3.10"}}


@pytest.mark.parametrize(
    ("text", "missing", "shipped"),
    [
        ("numpy>=2 # new\nA_b\nold; python_version < '3'", [], set()),
        ("numpy\n-c sub/c.txt", ["numpy<1"], {"sub/c.txt"}),
        ("-r sub/more.txt", ["six"], set()),
        ("./sub/x.whl ; python_version>'3'", ["./sub/x.whl ; python_version>'3'"], {"sub/x.whl"}),
        ("-e file:.", ["././."], {"."}),
    ],
)
def test_what_a_requirements_file_asks_for(tmp_path, text, missing, shipped):
    (tmp_path / "sub").mkdir()
    files = {
        "r.txt": text,
        "sub/c.txt": "numpy<1\nunused==1",
        "sub/more.txt": "six",
        "sub/x.whl": "",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    packages = RequirementsFile(EnvironmentSettings(requirements="r.txt"), tmp_path)
    assert HostRequirements(lines=packages.lines).missing_user_packages(FACTS) == missing
    assert packages.local == shipped
