"""How the model is put together. A part that the run's method lacks is left out."""

from collections.abc import Iterator

from dashboard.blocks import Blocks, Cell, Chart, Heading, Lead, Note, Table
from dashboard.charts.grids import Square, count_grid, grid
from dashboard.charts.training import fusion_curve, loss_panels
from dashboard.reading import has_returns, is_alone, joined, turn_names
from dashboard.wording import counted
from server.reporting.reports import Report
from server.reporting.wording import answered, has_noise, is_estimated

_PROJECTIONS = ("Query", "Key", "Value", "Output")
_MOST_PROTOTYPES = 40


def workings(report: Report) -> Blocks:
    adapted = any(stage["training"].get("ranks") for stage in report["stages"])
    kept = "this method retrains" if report["method"] == "pooled-full" else "never changes"
    yield Lead(
        "You do not need this page to judge the results. The model starts from a general-purpose "
        f"image network, which {kept}."
        + (" Hospitals teach small additions to it, called adapters." if adapted else "")
    )
    if has_noise(report) and report["method"] == "routed":
        yield Lead(
            "With noise, little can be learnt. So each hospital teaches only one small layer on "
            "top of that network, and the average of its images, by which the model judges which "
            "hospital an image resembles. No hospital starts from another's work."
        )
    unsent = ["their losses in training"] * has_noise(report)
    unsent += ["which hospital their images were taken for"] * is_estimated(report)
    if unsent:
        yield Note(f"To protect patients, the hospitals do not tell {' or '.join(unsent)}.")
    for part in (_routing, _prototypes, _losses, _fusion, _ranks):
        yield from part(report)


def _routing(report: Report) -> Blocks:
    sites = report["details"]["sites"]
    routed = {name: found["routing"] for name, found in sites.items() if found["routing"]}
    # With equal weights, the hospital that comes first would seem to be picked.
    if not routed or report["settings"].get("router", {}).get("kind") == "uniform":
        return
    targets = joined(report)
    rows = {name: [counts.get(target, 0) for target in targets] for name, counts in routed.items()}
    one = answered(report)
    source = f"{one.title()} from"
    yield Heading(f"Which hospital does each {one} look like?")
    yield Lead(" ".join(_routing_in_words(rows, targets, one)))
    chart = count_grid(rows, targets, source, "Taken for", f"{one.title()}s")
    yield Chart(f"Which hospital each {one} is taken for", chart)
    yield Note(
        "Mixing up two hospitals is not an error in itself: their images may simply look alike."
    )
    yield Table("routing", [source, *targets], [[n, *r] for n, r in rows.items()], shown=False)


def _routing_in_words(rows: dict[str, list[int]], targets: list[str], one: str) -> Iterator[str]:
    yield "Nobody tells the model where an image came from. It judges which hospital it resembles."
    if len(targets) == 1:
        yield f"Only {targets[0]} has had a turn, so every image is taken for one of theirs."
        return
    own = {name: row for name, row in rows.items() if name in targets}
    right = sum(row[targets.index(name)] for name, row in own.items())
    images, others = (sum(map(sum, part.values())) for part in (own, rows))
    if images:
        yield f"It picks the true one for {right:,} of {counted(images, f'test {one}')}."
    if others := others - images:
        yield (
            f"That leaves out {counted(others, one)} from hospitals that have not had their "
            "turn, which can only be taken for another's."
        )


def _prototypes(report: Report) -> Blocks:
    if not report["prototypes"] or is_alone(report):
        return
    labels, matrix = report["prototypes"]["labels"], report["prototypes"]["similarity"]
    names = [f"{label}\n{site}" for site, label in labels]
    shown = sorted(range(len(labels))[:_MOST_PROTOTYPES], key=lambda index: labels[index][1])
    squares = [
        Square(names[i], names[j], matrix[i][j], f"{matrix[i][j]:z.2f}")
        for i in shown
        for j in shown
    ]
    yield Heading("Do the hospitals mean the same by a diagnosis?")
    yield Lead(
        "Each hospital leaves a prototype of each diagnosis: the average of its cases as the model "
        "sees them. The darker a square, the more alike its two prototypes are. They are sorted by "
        "diagnosis, so one that looks alike everywhere makes a dark block on the diagonal."
        + " Noise was added to each, which makes them look less alike."
        * has_noise(report)
    )
    chart = grid(squares, "Prototype", "Compared with", "Similarity", legend=".1f")
    yield Chart("The similarity of every two prototypes", chart)
    if len(shown) < len(labels):
        yield Note(f"These are the first {len(shown)} of {counted(len(labels), 'prototype')}.")
    titles = [f"{label} at {site}" for site, label in labels]
    rows: list[list[Cell]] = [[title, *row] for title, row in zip(titles, matrix, strict=True)]
    yield Table("prototypes", ["Prototype", *titles], rows, shown=False)


def _losses(report: Report) -> Blocks:
    rounds = [
        (name, number, figures)
        for name, stage in zip(turn_names(report), report["stages"], strict=False)
        for number, figures in enumerate(stage["rounds"], start=1)
        if "loss" in figures
    ]
    if not rounds:
        return
    terms = list(dict.fromkeys(term for *_, figures in rounds for term in figures))
    yield Heading("Did training settle?")
    checked = (
        " If it rises on the cases held back for checking (dashed), the model may have begun to "
        "learn by heart."
    ) * ("validation_loss" in terms)
    yield Lead(f"The loss measures the model's errors while it learns, and should fall.{checked}")
    yield Chart("The loss in each round of training", loss_panels(report, rounds))
    rows: list[list[Cell]] = [
        [name, number, *map(figures.get, terms)] for name, number, figures in rounds
    ]
    yield Table("losses", ["Hospital", "Round", *terms], rows, shown=False)


def _fusion(report: Report) -> Blocks:
    newcomers = [stage for stage in report["stages"] if not stage["returning"]]
    shares = newcomers[-1]["training"].get("fusion")
    if not shares:
        return
    yield Heading("How much does a hospital inherit?")
    warm = report["settings"]["fusion"]["warm_start"]
    yield Lead(
        ("A hospital starts from the whole adapter of the one before it. " if warm else "")
        + "Before each round of training, part of a hospital's adapter is blended with those of "
        "the hospitals before it. This fusion schedule is set in advance, and is the same for all"
        f"{' in their first turns' * has_returns(report)}."
    )
    yield Chart("The share that a hospital keeps in each round", fusion_curve(shares))


def _ranks(report: Report) -> Blocks:
    ranks = {
        stage["site"] or "All together": stage["training"]["ranks"]
        for stage in report["stages"]
        if stage["training"].get("ranks")
    }
    if not ranks:
        return
    depth = report["software"]["shape"]["depth"]
    layers = [
        (name, depth - len(blocks) + number, block)
        for name, blocks in ranks.items()
        for number, block in enumerate(blocks, start=1)
    ]
    room = len(_PROJECTIONS) * report["settings"]["adapter"]["max_rank"]
    squares = [Square(n, str(layer), sum(block), str(sum(block))) for n, layer, block in layers]
    yield Heading("Where did each hospital change the network?")
    yield Lead(
        f"An adapter has room for {room} changes, called ranks, in each of the network's last "
        "layers. Training may switch some of them off. These stayed on"
        f"{', as each hospital last left them' * has_returns(report)}."
    )
    chart = grid(squares, "Adapter of", f"Layer, of {depth}", "Ranks", "d", span=(0, room))
    yield Chart("The ranks in use, by hospital and layer", chart)
    rows = [[name, layer, *block] for name, layer, block in layers]
    yield Table("ranks", ["Hospital", "Layer", *_PROJECTIONS], rows, shown=False)
