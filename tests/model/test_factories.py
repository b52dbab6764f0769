"""The functions and classes that a run file names are imported and called."""

import sys

import pytest
import torch

from dlctl.errors import SettingError
from dlctl.model.factories import build, build_function, enter_project
from dlctl.spec.run.factory import Factory, Function

CODE = """
def double(x): return 2 * x
def times(factor): return lambda x: factor * x
def needs(width, total_steps=None): return width, total_steps
class Triple:
    def __call__(self, x): return 3 * x
"""


@pytest.fixture(autouse=True)
def inside_a_project(tmp_path, monkeypatch):
    (tmp_path / "sub dir").mkdir()
    for name in ("user_code.py", "random.py", "sub dir/odd-name.py"):
        (tmp_path / name).write_text(CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("DLCTL_DATA_DIR", str(tmp_path / "data"))
    enter_project(tmp_path)
    yield
    sys.modules.pop("user_code", None)


def function(setting):
    return build_function(Function.model_validate(setting), ("loss",))


def test_a_class_is_constructed_a_function_used_and_a_factory_called():
    assert function("user_code.py:double")(1) == 2
    assert function("user_code:Triple")(1) == 3
    assert function({"factory": "user_code.py:times", "args": {"factor": 5}})(1) == 5
    assert function("torch.nn.functional:mse_loss") is torch.nn.functional.mse_loss


def test_a_file_is_the_module_that_user_code_imports():
    assert function("./user_code.py:double") is __import__("user_code").double


@pytest.mark.parametrize("file", ["random.py", "sub dir/odd-name.py"])
def test_a_file_whose_name_is_taken_or_is_not_an_identifier(file):
    assert function(f"{file}:double")(4) == 8


def test_optional_arguments_go_only_to_factories_that_name_them():
    factory = Factory(factory="user_code.py:needs", args={"width": 1})
    assert build(factory, ("model",), total_steps=9, rank=0) == (1, 9)
    with pytest.raises(SettingError, match="missing a required argument: 'width'"):
        build(Factory(factory="user_code.py:needs"), ("model",))
