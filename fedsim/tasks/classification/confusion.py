"""Scores of a confusion table: true class -> answer -> cases."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean

Confusion = Mapping[str, Mapping[str, int]]


def pooled(tables: Iterable[Confusion]) -> Confusion:
    total: dict[str, Counter[str]] = defaultdict(Counter)
    for table in tables:
        for label, answers in table.items():
            total[label].update(answers)
    return total


def support(table: Confusion) -> dict[str, int]:
    """The cases of each class that has any."""
    return {label: n for label in sorted(table) if (n := sum(table[label].values()))}


def cases(table: Confusion) -> int:
    return sum(support(table).values())


def accuracy(table: Confusion) -> float | None:
    correct = sum(answers.get(label, 0) for label, answers in table.items())
    return correct / n if (n := cases(table)) else None


def balanced_accuracy(table: Confusion) -> float | None:
    """Mean sensitivity over the classes that have cases, those the model never learnt included."""
    sensitivities = [table[label].get(label, 0) / n for label, n in support(table).items()]
    return fmean(sensitivities) if sensitivities else None


def always_largest(table: Confusion) -> Confusion:
    """The same cases, all given their own largest class: the best that one answer can do."""
    sizes = support(table)
    return {label: {max(sizes, key=sizes.__getitem__): n} for label, n in sizes.items()}
