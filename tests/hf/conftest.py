import pytest

from dlctl.hf.inspection import with_data_settings
from dlctl.spec.run.config import RunConfig
from tests.support import tiny_models


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture
def config_for(tmp_path, monkeypatch):
    """Return a function that makes a run's settings, in a project that is the working directory."""
    monkeypatch.chdir(tmp_path)

    def config_for(model, train, *, data=None, lora=None, **settings):
        settings = {"pretrained": str(model), **settings}
        run = {"model": settings, "lora": lora, "data": {"train": train, **(data or {})}}
        return with_data_settings(RunConfig.model_validate(run))

    return config_for
