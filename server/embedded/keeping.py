"""What a simulation keeps of a run in the sites' cache: its statistics and lists of cases."""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fedsim.errors import FedsimError, InputError, first_few
from fedsim.settings.sections import Settings
from server.planning.options import Options
from server.progress import Listener
from server.store import Journal, Workspace
from sites.cache.folder import cache_folder, cache_path


def vault(run_id: str, settings: Settings, cache: Path | None) -> Path | None:
    """Where a simulation keeps what its sites sent; None for the workspace.

    Exact statistics are patient data, so they lie with the rest of it. Those with noise are not,
    and could not be made again.
    """
    if settings.privacy.epsilon is not None:
        return None
    return _statistics_in(cache_folder(cache), run_id)


def find_journal(workspace: Workspace, run_id: str, cache: Path | None = None) -> Journal:
    """For reading any run's statistics: in the workspace, `cache`, its own or the default one."""
    own = Options.model_validate(workspace.load(run_id).options).cache
    caches = map(cache_path, (cache or own, own, None))
    journals = (Journal(workspace, run_id, _statistics_in(each, run_id)) for each in caches)
    return min(journals, key=lambda journal: len(journal.missing()))


def read_statistics(
    workspace: Workspace, run_id: str, cache: Path | None = None
) -> dict[str, bytes]:
    """Every artefact but the model, by name, as the content of a safetensors file."""
    journal = find_journal(workspace, run_id, cache)
    if journal.missing():
        raise InputError(
            f"The statistics of run {run_id} are neither in the workspace nor in the cache. "
            "Give --cache the folder that the run used."
        )
    return {name: journal.read(name) for name in sorted(journal.statistics())}


@contextmanager
def training_again(run_id: str, sites: Sequence[str], listener: Listener) -> Iterator[None]:
    """Say that these sites' statistics are gone, and what helps if they cannot be made again."""
    gone = f"The statistics that {first_few([*dict.fromkeys(sites)])} sent in run {run_id} are gone"
    if sites:
        listener.note(f"{gone} from the cache, so those stages train again from the images.")
    try:
        yield
    except InputError as error:
        if sites:
            error.add_note(
                f"{gone}, and making them again takes all the images as they were. If those are "
                "gone too, give --cache the folder that the run used."
            )
        raise


def _statistics_in(cache: Path, run_id: str) -> Path:
    return cache / "runs" / run_id / "statistics"


def has_erased(run_id: str, told: Mapping[str, int], caches: Sequence[Path | None]) -> bool:
    """Whether any of these sites has erased more patients from a run than it has `told`.

    If none of the caches has its list of the run's cases, it may have.
    """
    from sites.cases.state import RunState

    def erased(site: str) -> float:
        lists = filter(None, (RunState(cache_path(c), run_id, site).manifest() for c in caches))
        return max((len(each.history.erased) for each in lists), default=math.inf)

    return any(erased(site) > count for site, count in told.items())


def taught_by_erased(run_id: str, site: str, told: int, cache: Path | None) -> bool:
    """Whether the cache knows of a training or validation patient erased beyond those `told`."""
    from sites.cases.state import RunState

    with suppress(FedsimError, OSError):  # A model needs no cache, so a damaged one stops nothing.
        listed = RunState(cache_path(cache), run_id, site).manifest()
        return bool(listed and any(listed.history.erased[told:]))
    return False


def forget_run(run_id: str, cache: Path | None) -> None:
    """Remove what the sites kept for a run that will never go on, its statistics and scores too."""
    with suppress(InputError):
        for kind in ("runs", "scores"):
            shutil.rmtree(cache_folder(cache) / kind / run_id, ignore_errors=True)
