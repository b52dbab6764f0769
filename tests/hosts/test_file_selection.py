"""Which files of a project are shipped, and the hint for one that was not."""

import os
import subprocess

import pytest

from dlctl.hosts.sync.file_selection import select_files
from dlctl.hosts.sync.missing_file_hints import missing_file_hints
from tests.support.sshd import make_key


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.processes
def test_ignore_rules_agree_with_git(tmp_path):
    project = tmp_path / "work/project"
    write(tmp_path, {".gitignore": "*.log\n/top.txt\nwork/project/far.txt\n"})
    names = "a.py a.log top.txt far.txt build/x sub/build sub/keep.log sub/x.tmp x.tmp d/e/f.bin"
    write(project, dict.fromkeys([*names.split(), "data/a", "data/keep", "local"], ""))
    write(project, {".gitignore": "build/\n!build/x\n**/e/*.bin\ndata/*\n!data/keep\n\\\n"})
    write(project, {"sub/.gitignore": "!keep.log\r\n*.tmp\r\n"})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    write(tmp_path, {".git/info/exclude": "local\n"})
    listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=project)
    assert sorted(select_files(project).files) == listed.decode().split()


def test_git_rules_that_ignore_the_entire_project_do_not_apply(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*\n", "project/a.py": ""})
    assert select_files(tmp_path / "project").files == ["a.py"]


def test_dlctlignore_overrules_gitignore_and_named_files_overrule_both(tmp_path):
    write(tmp_path, {".gitignore": ".*ignore\n*.csv\ndata/\n", ".dlctlignore": "!in.csv\nnotes\n"})
    names = "in.csv out.csv notes data/named.csv data/other data/all/a.csv data/all/.env"
    write(tmp_path, dict.fromkeys(names.split(), ""))
    selection = select_files(tmp_path, {"data/named.csv", "data/all"})
    assert selection.files == ["data/all/a.csv", "data/named.csv", "in.csv"]
    assert selection.excluded["notes"] == ".dlctlignore ignores it"


def test_what_is_never_shipped_even_if_named(tmp_path):
    project = tmp_path / "project"
    never = ".env .env.local prod.env .git/config env/pyvenv.cfg old/events.jsonl old/run.yaml"
    write(project, dict.fromkeys([*never.split(), "a.py", "lib/b.py", "__pycache__/a.pyc"], ""))
    write(project, {"parser.py": 'HEADER = "-----BEGIN PRIVATE KEY-----"\n'})
    write(tmp_path, {"outside": ""})
    make_key(project / "deploy")
    write(project, {"account.json": repr((project / "deploy").read_text())})
    links = {"out": "../outside", "alias.py": "a.py", "more": "lib", "lib/up": "..", "gone": "x"}
    for name, target in (links | {"settings": ".env", "peek": ".git/config"}).items():
        (project / name).symlink_to(target)
    os.mkfifo(project / "pipe")
    selection = select_files(project, set(os.listdir(project)))
    assert selection.files == [
        "a.py",
        "alias.py",
        "deploy.pub",
        "lib/b.py",
        "more/b.py",
        "parser.py",
    ]


@pytest.mark.parametrize(
    ("message", "hint"),
    [
        ("No such file or directory: './data/a b.csv'", "data was not shipped: .gitignore ignores"),
        ("OSError: data/x.npy not found.", "data was not shipped"),
        ("No module named 'secret'", "secret.py was not shipped"),
        ("No such file or directory: '.env'", ".env files are never shipped"),
        ("No such file or directory: 'other/data.csv'", None),
        ("the data was not found", None),
    ],
)
def test_a_missing_file_is_explained(tmp_path, message, hint):
    write(tmp_path, {".gitignore": "data\nsecret.py", "data/x": "", "secret.py": "", ".env": ""})
    hints = missing_file_hints(message, select_files(tmp_path))
    assert hint in hints[0] if hint else hints == []
