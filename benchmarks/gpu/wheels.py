"""Downloads and installs what `make gpu` needs apart from torch. It uses only the standard library.

`make gpu-wheels` runs this file, on a machine with a network, to fill a folder with wheels.
"""

import argparse
import importlib.util
import json
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

ROOT = Path(__file__).parents[2]
LIMIT_MIB = 60
FOR_TESTS = ["hypothesis", "psutil", "pyte", "pytest", "pytest-timeout"]
_GLIBC_MINORS = range(17, 29)  # torch's own wheels need 2.28 at most


def requirements() -> list[str]:
    """Return dlctl's dependencies without torch, and those of the GPU tests."""
    # Python 3.10 has no tomllib.
    listed = re.search(r"(?ms)^dependencies = \[$(.*?)^\]", (ROOT / "pyproject.toml").read_text())
    lines = re.findall(r'(?m)^\s*"(.+?)"', listed[1])
    return [line for line in lines if not re.match(r"torch(?![\w-])", line)] + FOR_TESTS


def download(folder: Path, wanted: list[str], options: list[str]) -> None:
    """Replace the folder's wheels. If the download fails, the old ones stay."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as fresh:
        _pip(
            folder,
            ["download", "--only-binary=:all:", f"--dest={fresh}", *options, *wanted],
            f"--constraint={ROOT / 'constraints.txt'}",
            remedy="this needs a network; on a machine with none, bring the folder that "
            "`make gpu-wheels` builds elsewhere",
        )
        for old in folder.glob("*.whl"):
            old.unlink()
        for new in Path(fresh).iterdir():
            new.rename(folder / new.name)


def install(folder: Path, wanted: list[str], target: Path) -> list[str]:
    """Put what this Python lacks into `target`, and return its names. Nothing else changes."""
    offline = ["install", "--no-index", f"--find-links={folder}"]
    remedy = (
        f"build {folder} again: make gpu-wheels WHEELS_PYTHON={sysconfig.get_python_version()} "
        f"WHEELS_MACHINE={sysconfig.get_platform().rpartition('-')[2]}"
    )
    # With --target alone, pip would also shadow packages that torch is already working with.
    report = _pip(folder, [*offline, "--dry-run", "--report=-", *wanted], remedy=remedy)
    lacking = json.loads(report)["install"]
    names = [each["metadata"]["name"] for each in lacking]
    if "torch" in names:
        sys.exit(f"error: a package in {folder} asks for another torch\n  {remedy}")
    if files := [url2pathname(urlparse(each["download_info"]["url"]).path) for each in lacking]:
        _pip(folder, [*offline, "--no-deps", f"--target={target}", *files], remedy=remedy)
    return names


def _pip(folder: Path, arguments: list[str], *more: str, remedy: str) -> str:
    """Run pip. A Python with no pip runs one straight from its wheel."""
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled")
    if own := sorted(folder.glob("pip-*.whl")):
        pip = [f"{own[-1]}/pip"]
    elif importlib.util.find_spec("pip"):
        pip = ["-m", "pip"]
    elif spare := sorted(bundled.glob("pip-*.whl")):
        pip = [f"{spare[-1]}/pip"]
    else:
        sys.exit(f"error: {sys.executable} has no pip, and {folder} has no wheel of it\n  {remedy}")
    command = [sys.executable, *pip, "--quiet", "--disable-pip-version-check", *arguments, *more]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        said = "\n  ".join(done.stderr.strip().splitlines()[-3:])
        sys.exit(f"error: pip {arguments[0]} failed\n  {said}\n  {remedy}")
    return done.stdout


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", required=True, help="the GPU machine's version, like 3.12")
    parser.add_argument("--machine", required=True, help="what `uname -m` prints there")
    given = parser.parse_args()
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    options = [f"--python-version={given.python}", "--implementation=cp"]
    options += [f"--platform={tag}_{given.machine}" for tag in tags]
    download(given.folder, requirements(), options)
    sizes = [wheel.stat().st_size / 2**20 for wheel in given.folder.glob("*.whl")]
    print(f"{given.folder}: {len(sizes)} wheels for Python {given.python}, {sum(sizes):.1f} MiB")
    return f"error: that is over {LIMIT_MIB} MiB" if sum(sizes) > LIMIT_MIB else None


if __name__ == "__main__":
    sys.exit(main())
