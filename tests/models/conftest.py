from types import SimpleNamespace

import pytest

import fedsim
from server.export import write_export
from server.store.workspace import Workspace
from tests.helpers import for_method, write_masked_federation, write_site


@pytest.fixture(scope="session")
def export_run(tmp_path_factory, tiny):
    """Run on the federation that `write` makes in a folder, and export the model."""

    def run(write, settings=None, **options):
        folder = tmp_path_factory.mktemp("exported")
        made = SimpleNamespace(
            **{name: folder / name for name in ("data", "workspace", "cache", "model")}
        )
        write(made.data)
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("FEDSIM_DATABASE_URL", raising=False)
            options |= {"workspace": made.workspace, "cache": made.cache, "device": "cpu"}
            base = for_method(tiny, options.get("method"), options.get("task"))
            made.report = fedsim.simulate(made.data, settings=base | (settings or {}), **options)
            write_export(Workspace(made.workspace), None, made.model)
        return made

    return run


@pytest.fixture(scope="session")
def classifier(export_run, tiny_clip):
    """Nothing tells ash from slate, so its scores depend on every digit of the model."""

    def write(folder):
        write_site(folder / "north", {"red": 20, "ash": 20, "slate": 20}, "2015", border=0)
        write_site(folder / "east", {"blue": 20, "ash": 20, "slate": 20}, "2019", border=128)

    settings = {"zero_shot.model": str(tiny_clip), "zero_shot.ridge": 0.1}
    return export_run(write, settings | {"positive": ["ash", "red"]})


@pytest.fixture(scope="session")
def segmenter(export_run):
    return export_run(
        write_masked_federation,
        {"train.epochs": 6, "train.learning_rate": 0.02},
        task="segmentation",
    )
