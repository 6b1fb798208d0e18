"""Sentences on where a run comes from, and what that changed."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedsim.protocol import News
from fedsim.tasks import METRICS
from server.planning.change import Change, Review


def origin(report: Mapping[str, Any]) -> list[str]:
    """Of a report. None if its run has no parent."""
    if not report["change"]:
        return []
    change = Change.model_validate(report["change"])
    return [
        f"This is run {report['parent']} {what_changed(change)}",
        *(f"{site}: {news_text(news)}" for site, news in change.news.items()),
        *(verdict(change.review) if change.review else ()),
        *(
            f"{gone} has withdrawn, but what was learnt at {', '.join(heirs)} inherited from it."
            for gone, heirs in change.traces.items()
            if gone not in report["order"]
        ),
    ]


def what_changed(change: Change) -> str:
    """The end of a sentence that begins with the parent, and one on who trained."""
    others = ", ".join(n for n in change.trained if (n, "join") != (change.site, change.action))
    erased = f"the patients erased at {', '.join(change.erased)}"
    what = {
        "join": f"with {change.site} added",
        "withdraw": f"without {change.site}",
        "update": "brought up to date",
        "erase": f"without {erased}",
        "score": "scored again",
    }[change.action]
    if change.erased and change.action != "erase":
        what += f", and without {erased}"
    if not others:
        return f"{what}. No {'other ' * (change.action == 'join')}site trained."
    return f"{what}. Trained again: {others}."


def news_text(news: News) -> str:
    found = f"{news.new} new, {news.changed} changed and {news.gone} gone, in cases."
    waiting = f" Too few of their class to be taught yet: {news.waiting}."
    return found + waiting * bool(news.waiting)


def verdict(review: Review) -> Iterator[str]:
    margin = f"{100 * review.margin:g} points"
    judged = {name: each for name, each in review.sites.items() if each}
    words = {name: METRICS[each.metric].in_sentence for name, each in judged.items()}
    score = " or ".join(dict.fromkeys(words.values()))
    if review.worse:
        losses = ", ".join(
            f"{name} ({words[name]} from {judged[name].before:.1%} to {judged[name].after:.1%})"
            for name in review.worse
        )
        yield (
            f"WORSE: on validation cases, the update cost more than {margin} at {losses}. So this "
            "model is not the one that is offered by default."
        )
    elif any(each.deviation for each in judged.values()):
        hidden = review.margin + 2 * max(each.deviation for each in judged.values())
        yield (
            f"On validation cases, no site clearly lost more than {margin} of {score} by the "
            f"update. Noise could hide a loss of {min(100 * hidden, 100):.0f} points."
        )
    elif judged:
        among = " that can be judged" * (len(judged) < len(review.sites))
        yield (
            f"On validation cases, no site{among} lost more than {margin} of {score} by the update."
        )
    if unjudged := ", ".join(name for name in review.sites if name not in judged):
        yield f"Too few validation patients to tell whether the update did harm: {unjudged}."
