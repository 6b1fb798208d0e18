"""Workspaces with something to show: a model that errs, awkward names, and runs that end badly."""

import signal
import sys
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest

import fedsim
from fedsim import cli
from fedsim.errors import RunError
from server.planning.options import Options
from server.progress import Listener
from server.reporting.reports import build_report
from server.runs import launch
from server.store.workspace import Workspace
from tests.helpers import set_flags, write_masked_site, write_site, write_table
from tests.server.runs.clinic import add, cases_of, edit

MARKED_UP = "<b>St *Mary's* $1$ :red[x] & co"
if sys.platform == "win32":  # It also names a folder.
    MARKED_UP = "St _Mary's_ $1$ [x] &amp; co"
FORMULA = "=1+1"


def write_noisy_site(folder, counts, acquired, border, wrong=0.2):
    """Some labels are wrong, so that no score is 100% and no two are alike."""
    rows = write_site(folder, counts, acquired, border)
    rng = np.random.default_rng(border)
    for row in rows:
        row["sex"] = rng.choice(["female", "male"])
        if rng.random() < wrong:
            row["label"] = rng.choice(list(counts))
    write_table(folder / "labels.csv", rows)


def write_awkward_federation(folder):
    """Three classes look alike. The second site brings new ones; the last is too small to judge."""
    write_noisy_site(folder / "north", {"red": 60, "green": 30, "grey": 30, "ash": 30}, "2015", 0)
    later = {"red": 60, "grey": 40, "blue": 30, FORMULA: 30}
    write_noisy_site(folder / MARKED_UP, later, "2019-05", 128)
    write_noisy_site(folder / FORMULA, {"red": 8, "green": 7, "blue": 2}, "2022-01-31", 255, 0)
    return folder


def write_synthetic_masks(folder):
    write_masked_site(folder / "north", {"red": 1}, "2015", cases=60)
    write_masked_site(folder / "east", {"red": 1, "green": 2}, "2019", border=90, cases=60)
    (folder / "federation.toml").write_text("synthetic = true\n[structures]\nred = 1\ngreen = 2\n")
    return folder


def write_graded_site(folder):
    write_noisy_site(folder / "north", {"red": 60, "green": 60, "blue": 60}, "2015", 0, wrong=0.4)
    grades = "[settings]\ntask = 'ordinal'\ngrades = ['red', 'green', 'blue']\n"
    (folder / "federation.toml").write_text(grades)
    return folder


def simulate(folder, data, settings, **options):
    folders = {"workspace": folder / "workspace", "cache": folder / "cache"}
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FEDSIM_DATABASE_URL", raising=False)
        return fedsim.simulate(data, settings=settings, device="cpu", **folders, **options)


def run_command(folder, *words):
    """For a fixture that outlives a test. Returns the latest run's report."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FEDSIM_DATABASE_URL", raising=False)
        patch.setattr(signal, "signal", lambda *_: None)
        words += ("--workspace", folder / "workspace")
        patch.setattr(sys, "argv", ["fedsim", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
    assert not stop.value.code
    return build_report(Workspace(folder / "workspace"))


def a_models_life(folder, tiny):
    """It is validated, watched, updated, and then updated with wrong labels.

    In the first update, the second hospital has a new scanner and a new diagnosis.
    """
    data, settings = folder / "pair", tiny | {"split.validation": 0.2, "split.test": 0.3}
    north, south = data / "north", data / MARKED_UP
    add(north, {"red": 40, "ash": 30, "grey": 30}, "2015")
    add(south, {"red": 40, "ash": 30}, "2019", border=128)
    flags = ["--data", data, "--cache", folder / "cache", "--seeds", "1", *set_flags(settings)]
    run_command(folder, "validate", "--devices", "cpu", *flags)
    first = simulate(folder, data, settings)
    add(north, {"red": 15, "ash": 15}, "2021")
    add(south, {"red": 15, "blue": 25}, "2022", border=255)
    updated = run_command(folder, "update", "--device", "cpu", "--margin", "50")
    new = folder / "new" / "north"
    add(new, {"red": 12, "ash": 9, "grey": 9}, "2024-01")
    add(new, {"green": 20}, "2024-02", border=200, label="red")
    add(new, {"red": 12, "ash": 9, "grey": 9}, "2024-03")
    run_command(folder, "export", first["run"], "--to", folder / "model")
    run_command(folder, "monitor", folder / "model", new, "--cache", folder / "cache")
    cases, wrong = cases_of(folder / "cache", updated["run"], "north"), {"red": "ash"}
    bad = {c.file: wrong.get(c.label, "red") for c in cases if c.split == "train"}
    edit(north, lambda row: row | {"label": bad.get(row["file"], row["label"])})
    harmed = run_command(folder, "update", "--device", "cpu")
    workspace = Workspace(folder / "workspace")
    return SimpleNamespace(workspace=workspace, first=first, updated=updated, harmed=harmed)


def by_the_calendar(folder, tiny, **settings):
    """By quarter. Nothing is dated in the last of 2020, and both teach in the second of 2021."""
    dates = {"north": ("2020-05", "2020-08", "2021-04"), "south": ("2021-02", "2021-05")}
    for border, (name, months) in enumerate(dates.items()):
        for month in months:
            counts = {"ash": 25, "grey": 25} | ({"blue": 20} if month == "2021-04" else {})
            add(folder / "pair" / name, counts, month, border=128 * border)
    return simulate(folder, folder / "pair", tiny | {"schedule.period": "quarter"} | settings)


class Gate(Listener):
    """Holds a run after each stage, until it is told to go on or to fail."""

    def __init__(self, workspace):
        self.workspace, self.stages, self.error = workspace, 0, None
        self.held, self.released = threading.Semaphore(0), threading.Semaphore(0)

    def opened(self, run_id):
        self.run_id = run_id

    def working(self, activity):
        stages = len({row.stage for row in self.workspace.load(self.run_id).metrics})
        if stages > self.stages:
            self.stages = stages
            self.held.release()
            self.released.acquire()
        if self.error:
            raise self.error

    def wait(self):
        assert self.held.acquire(timeout=120), "the run did not reach another stage"

    def fail(self, message):
        self.error = RunError(message)
        self.released.release()


@contextmanager
def held_run(folder, data, settings):
    """A real run on a thread, held after its first stage. Leaving makes it fail."""
    workspace = Workspace(folder / "workspace")
    options = Options.gather(
        data=data,
        demo=None,
        preset=None,
        config=None,
        flags={},
        settings=settings,
        cache=folder / "cache",
    )
    gate = Gate(workspace)

    def run():
        with suppress(RunError):
            launch.Launcher(workspace, "cpu", gate).start(options)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        gate.wait()
        yield gate
    finally:
        gate.fail("The <i>disk</i> is *full*.")
        thread.join()
