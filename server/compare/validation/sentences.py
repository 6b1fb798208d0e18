"""An external validation in a clinician's words."""

from collections.abc import Iterator

from fedsim.errors import first_few
from fedsim.metrics.intervals import FEWEST_PATIENTS
from fedsim.metrics.screening import FEWEST_POSITIVES
from fedsim.tasks import TASKS, Task
from server.reporting import caveats
from server.reporting.reports import Report
from server.reporting.wording import has_noise, is_estimated, percent

_VERDICTS = {
    "worse": "worse than the site's own model at {}",
    "better": "better than the site's own model at {}",
    "noise": "not clearly different from the site's own model at {}",
}


def summary(validation: Report) -> list[str]:
    task, mean, sites = TASKS[validation["task"]], validation["mean"], validation["sites"]
    judged = [name for name, site in sites.items() if site["external"][task.headline] is not None]
    if not judged:
        return ["No site has enough test patients to judge the other hospitals' model there."]
    where = f"At {judged[0]}" if len(judged) == 1 else f"On average over {len(judged)} sites"
    first = f"{where}, a model that has never seen the hospital has {_a_score(task)} of "
    first += _score(mean["external"], task.headline)
    changes = _comparable(mean, task)
    if "against_alone" in changes:
        first += f", against {_score(mean['alone'], task.headline)} for the site's own model"
    sentences = [f"{first}."]
    sentences += [_on_joining(changes["on_joining"])] if "on_joining" in changes else []
    verdicts = {name: site["against_alone"]["verdict"] for name, site in sites.items()}
    told = [
        text.format(first_few(names, 30))
        for verdict, text in _VERDICTS.items()
        if (names := [name for name, own in verdicts.items() if own == verdict])
    ]
    sentences += [f"The others' model is {'; and '.join(told)}."] * bool(told)
    if lacking := [name for name, site in sites.items() if site["shared"]]:
        sentences.append(
            f"At {first_few(lacking, 30)}, {task.words.things.lower()} that the others did not "
            "teach count against their model."
        )
    return sentences


def of_site(validation: Report, name: str) -> list[str]:
    task, site = TASKS[validation["task"]], validation["sites"][name]
    teachers = first_few(site["taught_by"], 12)
    if site["external"][task.headline] is None:
        sentences = [f"{name} has too few test {site['unit']} to judge the model of {teachers}."]
    else:
        chance = site["external"].get(task.metrics[task.headline].baseline)
        floor = f", where always giving one answer scores {percent(chance)}%" if chance else ""
        sentences = [
            f"At {name}, the model taught by {teachers} has {_a_score(task)} of "
            f"{_score(site['external'], task.headline)}{floor}.",
        ]
        words = {"against_alone": _against_alone, "on_joining": _on_joining}
        sentences += [words[key](change) for key, change in _comparable(site, task).items()]
    return [*sentences, *_on_unmet(validation, site, task), *_on_screening(validation, site)]


def _comparable(site: Report, task: Task) -> Report:
    """The changes between the scores as they are shown.

    Estimated counts can leave each model with other classes or sites that are enough to count.
    """
    ends = {"against_alone": ("alone", "external"), "on_joining": ("external", "joined")}
    return {
        key: site[key]
        for key, models in ends.items()
        if site[key]["difference"] is not None
        and [percent(site[key][end]) for end in ("before", "after")]
        == [percent(site[model][task.headline]) for model in models]
    }


def _title(task: Task) -> str:
    return task.metrics[task.headline].in_sentence


def _a_score(task: Task) -> str:
    title = _title(task)
    return f"{'an' if title[0] in 'aeiouAEIOU' else 'a'} {title}"


def _score(scores: Report, key: str) -> str:
    interval = scores["intervals"][key]
    bounds = f" ({100 * interval[0]:.0f} to {100 * interval[1]:.0f})" if interval else ""
    return f"{percent(scores[key])}%{bounds}"


def _certainty(change: Report) -> str:
    if not change["interval"]:
        return f", but under {FEWEST_PATIENTS} test patients cannot tell that from chance"
    low, high = (f"{100 * end:+z.1f}" for end in change["interval"])
    told = "may be chance" if change["verdict"] == "noise" else "is more than chance explains"
    return f", which {told} (95% interval {low} to {high})"


def _against_alone(change: Report) -> str:
    points, own = percent(abs(change["difference"])), f"{percent(change['before'])}%"
    if not float(points):
        return f"The site's own model scores the same, {own}."
    side = "above" if change["difference"] > 0 else "below"
    return f"That is {points} points {side} the {own} of the site's own model{_certainty(change)}."


def _on_joining(change: Report) -> str:
    points, after = percent(abs(change["difference"])), f"{percent(change['after'])}%"
    if not float(points):
        return f"Joining leaves it at {after}."
    verb = "raises" if change["difference"] > 0 else "lowers"
    return f"Joining {verb} it by {points} points to {after}{_certainty(change)}."


def _on_unmet(validation: Report, site: Report, task: Task) -> Iterator[str]:
    if not site["unmet"]:
        return
    runs = len(validation["repeats"])
    names = (c if n == runs else f"{c} (in {n} of {runs} runs)" for c, n in site["unmet"].items())
    yield (
        f"The others did not teach {first_few(names, 30)}, so their model {task.words.unlearnt}."
    )
    if site["external"][task.headline] is None:
        return
    things = task.words.things.lower()
    if not site["shared"]:
        yield "Those cases are too few to count in the scores."
    elif any(each["difference"] is None for each in site["shared"].values()):
        yield f"That counts against it, and too few shared {things} are left to judge it without."
    else:
        change = site["shared"]["against_alone"]
        yield (
            f"That counts against it. On the shared {things} it scores "
            f"{percent(change['after'])}%, against {percent(change['before'])}% for the site's own "
            f"model and {percent(site['shared']['gain']['after'])}% after joining."
        )


def _on_screening(validation: Report, site: Report) -> Iterator[str]:
    keys = "patient_sensitivity", "patient_specificity"
    if all(site["external"].get(key) is not None for key in keys):
        found, cleared = (_score(site["external"], key) for key in keys)
        yield (
            f"At the threshold that the others chose, it flags {found} of the {site['unit']} with "
            f"{' or '.join(validation['positive'])}, and clears {cleared} of those without."
        )


def notes(validation: Report, run: Report, *, without_threshold: bool) -> list[str]:
    """`run` is the report of any of its runs in which the sites join."""
    task, sites, seeds = TASKS[validation["task"]], validation["sites"], len(validation["seeds"])
    units = {site["unit"] for site in sites.values()}
    unit = units.pop() if len(units) == 1 else "patients or images"
    said = [task.metrics[task.headline].meaning, *_on_design(validation, unit)]
    if task.site_means:
        external = {name: site["external"] for name, site in sites.items()}
        prefix = "In one seed or more: " * (seeds > 1)
        said += [prefix + text for text in caveats.on_small(external, task, unit)]
    if any(site["unmet"] for site in sites.values()):
        if task.site_means and not is_estimated(validation):
            said.append(
                "The AUROC of the others' model leaves out what they did not teach, so there it "
                "is not comparable with the other two."
            )
        if validation["positive"]:
            said.append(
                "Before a site joins, its patients with a diagnosis that the others did not teach "
                "count in sensitivity or specificity only if the setting 'positive' or 'negative' "
                "names it."
            )
    if validation["positive"]:
        said.append(
            "Sensitivity and specificity are at a threshold from the validation cases of the "
            "sites that have joined. Training alone, all sites share one threshold."
        )
    if without_threshold:
        said.append(
            f"A model with under {FEWEST_POSITIVES} positive validation {unit}, or too rough a "
            "count of them, has no threshold, and is left out of sensitivity and specificity. "
            "Those may then rest on other patients for each of the three models."
        )
    said += filter(None, (validation["privacy"]["statement"], validation["privacy"]["counts"]))
    if has_noise(validation):
        said.append(
            "Training alone has no noise, as it shares no model. The guarantee covers one run's "
            "model, and not several together. Noise can hide which classes a small site has, so "
            "more may be untaught than are named here."
        )
    return [*said, *caveats.on_split(run), *caveats.on_loops(run), *caveats.on_method(run)]


def _on_design(validation: Report, unit: str) -> Iterator[str]:
    if is_estimated(validation):
        yield (
            f"In brackets, 95% intervals over {unit}. Estimated counts cannot be paired, and a "
            "difference covers only the sites and classes that count for both models."
        )
    else:
        yield (
            f"A site's three models are tested on the same {unit}. In brackets, 95% intervals "
            "over them, which are paired for a difference."
        )
    yield "After joining, a hospital is the last to have joined. A later one can move its scores."
    if folds := validation["folds"]:
        yield f"The test cases of a {folds}-fold cross-validation are scored together."
    else:
        yield "Only each site's test split is scored. To test every patient once, give --folds 5."
    if (seeds := len(validation["seeds"])) > 1:
        yield f"Scores and intervals are means over {seeds} seeds, which reuse the same {unit}."
    if failed := validation["failed"]:
        titles = first_few(f"'{title}'" for title in failed)
        yield f"Each seed or fold with a failed run is left out, which may bias this: {titles}."
    hospitals = [site["hospital"] for site in validation["sites"].values()]
    if several := [name for name in dict.fromkeys(hospitals) if hospitals.count(name) > 1]:
        yield f"The sites of one hospital are left out together: {first_few(several, 30)}."
