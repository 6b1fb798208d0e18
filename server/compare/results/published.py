"""Figures from the DK-DDIL and DCRM-ViT papers and their supplements. None is ours."""

Scores = dict[str, float]


def _both(average: float | None, final: float | None) -> Scores:
    scores = {"average_accuracy": average, "final_accuracy": final}
    return {name: round(score / 100, 4) for name, score in scores.items() if score is not None}


# Average and final accuracy, in the order begun from each of the four sites.
_OFFICE_HOME = {
    "dk-ddil": ((84.35, 86.29), (85.70, 87.22), (91.23, 86.45), (87.30, 85.85)),
    "l2p": ((78.80, 81.24), (77.19, 80.72), (86.73, 80.57), (83.05, 80.53)),
    "dualprompt": ((77.30, 80.42), (77.52, 80.40), (87.15, 80.77), (82.51, 79.72)),
    "coda-prompt": ((81.37, 84.18), (82.48, 84.38), (89.62, 84.31), (85.51, 83.78)),
    "ranpac": ((82.22, 84.70), (83.73, 85.72), (89.89, 85.57), (86.26, 85.42)),
    "ease": ((80.96, 83.37), (80.25, 83.03), (87.68, 83.18), (84.71, 83.27)),
    "simplecil": ((75.40, 78.44), (73.12, 78.44), (84.01, 78.44), (81.35, 78.44)),
    "aper": ((75.82, 78.82), (75.63, 80.19), (85.37, 79.85), (82.10, 79.35)),
    "dgr": ((74.55, 66.00), (73.95, 63.11), (74.93, 65.21), (71.03, 65.48)),
    "mos": ((79.46, 83.12), (82.59, 85.15), (89.36, 84.33), (84.55, 83.61)),
    "duct": ((81.88, 85.80), (80.27, 85.64), (90.22, 85.57), (87.19, 85.81)),
    "cl-lora": ((79.20, 84.04), (79.36, 83.78), (89.13, 83.95), (85.75, 84.14)),
}
# By the name that `fedsim import` gives the data set, then by method and a study's variant.
_FIGURES = {
    "Skin": {
        ("dk-ddil", ""): _both(77.03, 71.52),
        ("ranpac", ""): _both(74.79, 66.89),
        ("dk-ddil", "positive + negative"): _both(None, 69.88),
        ("dk-ddil", "positive + intra"): _both(76.43, None),
        ("dk-ddil", "negative + intra"): _both(75.39, None),
        ("dk-ddil", "positive"): _both(75.60, None),
        ("dk-ddil", "negative"): _both(75.43, None),
        ("dk-ddil", "intra"): _both(74.70, None),
        ("dk-ddil", "no term"): _both(73.47, None),
    },
    "Cyst-X T1": {("dk-ddil", ""): _both(53.34, 51.08), ("ranpac", ""): _both(52.56, 48.20)},
    "Office-Home": {
        (method, f"from site {first}" if first > 1 else ""): _both(*figures)
        for method, orders in _OFFICE_HOME.items()
        for first, figures in enumerate(orders, start=1)
    },
    "Fetal Planes": {("dcrm-vit", ""): _both(None, 89.3)},
    "BUS-UCLM": {("dcrm-vit", ""): {"final_dice": 0.862}},
    "BUSI": {("dcrm-vit", ""): {"final_dice": 0.789}},
    "ACDC": {("dcrm-vit", ""): {"final_dice": 0.928}},
}
# Where the paper made a study whose pattern is worth seeing beside any data.
_HOME = {"contrast": "Skin"}


def published(federation: str, study: str | None) -> tuple[str, dict[tuple[str, str], Scores]]:
    """The papers' data set to quote, and its figures."""
    name = _HOME.get(study or "", federation)
    return name, _FIGURES.get(name, {})
