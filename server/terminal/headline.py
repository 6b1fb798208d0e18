"""What each site gets from a finished run: the first thing that its report shows."""

from rich.console import Console

from fedsim.errors import first_few
from fedsim.hosting.console import new_table, print_whole
from fedsim.tasks import METRICS, TASKS
from server.reporting.caveats import on_few
from server.reporting.hospitals import FORGETTING, WORST
from server.reporting.reports import Report
from server.reporting.wording import (
    by_image,
    count_text,
    counted_title,
    known_scores,
    lowest_sites,
    mean_title,
    percent,
    with_interval,
)

AGAINST = {"better": "better than", "worse": "worse than", "noise": "not clearly different from"}
ONE_ANSWER = "One answer"


def print_headline(console: Console, report: Report) -> list[str]:
    """Gives the caveats that it has printed."""
    task, last, summary = TASKS[report["task"]], report["stages"][-1], report["summary"]
    if not task.site_means:
        return []
    metric, mean, caveats = METRICS[task.headline], last["pooled"], [*on_few(report)]
    if not (worst := summary[WORST]):
        console.print(f"\nNo site has enough test {mean['unit']} for a {metric.in_sentence}.")
        console.print(*caveats, sep="\n", soft_wrap=False)
        return caveats
    console.print(f"\nWithin each site at the end, in %{by_image(report)}", style="bold")
    keys = known_scores(report, [*task.site_means, *filter(METRICS.__contains__, task.compared)])
    titles = [METRICS[key].short if key in METRICS else ONE_ANSWER for key in keys]
    table = new_table(["Site"], [counted_title(report), *titles])
    for name, scores in last["sites"].items():
        cases = count_text(report, scores["n"])
        table.add_row(name, cases, *(with_interval(scores, key) for key in keys))
    table.add_section()
    table.add_row(mean_title(mean), "", *(with_interval(mean, key) for key in keys), style="bold")
    print_whole(console, table)
    if verdict := mean["against_baseline"][task.headline]["verdict"]:
        console.print(f"That is {AGAINST[verdict]} always giving one answer at each site.")
    if lowest := lowest_sites(report):
        console.print(f"Worst site: {first_few(lowest)}, {percent(worst['score'])}%")
    if summary[FORGETTING] is not None:
        console.print(
            f"Forgetting: {percent(summary[FORGETTING])} points of {metric.in_sentence}, where "
            "gains at sites offset losses",
            soft_wrap=False,
        )
    for sentence in caveats:
        console.print(sentence, soft_wrap=False)
    return caveats
