from types import SimpleNamespace

import pytest

from tests.dashboard.scenes import a_models_life, simulate, write_awkward_federation


@pytest.fixture(scope="session")
def awkward(tmp_path_factory, tiny):
    """A finished run that errs, with screening and subgroups. Its workspace is only to be read."""
    folder = tmp_path_factory.mktemp("awkward")
    data = write_awkward_federation(folder / "trio")
    settings = tiny | {"train.epochs": 2, "positive": ["red"], "subgroups": ["sex"]}
    report = simulate(folder, data, settings)
    return SimpleNamespace(
        folder=folder, workspace=folder / "workspace", data=data, settings=settings, report=report
    )


@pytest.fixture(scope="session")
def life(tmp_path_factory, tiny):
    """Its workspace is only to be read."""
    return a_models_life(tmp_path_factory.mktemp("life"), tiny)
