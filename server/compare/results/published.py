"""Figures from the DK-DDIL and DCRM-ViT papers and their supplements. None is ours."""

Scores = dict[str, float]


def _both(average: float | None, final: float | None) -> Scores:
    scores = {"average_accuracy": average, "final_accuracy": final}
    return {name: round(score / 100, 4) for name, score in scores.items() if score is not None}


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
        ("dk-ddil", ""): _both(84.35, 86.29),
        ("dk-ddil", "from site 2"): _both(85.70, 87.22),
        ("dk-ddil", "from site 3"): _both(91.23, 86.45),
        ("dk-ddil", "from site 4"): _both(87.30, 85.85),
        ("ranpac", ""): _both(82.22, 84.70),
        ("ranpac", "from site 2"): _both(83.73, 85.72),
        ("ranpac", "from site 3"): _both(89.89, 85.57),
        ("ranpac", "from site 4"): _both(86.26, 85.42),
        ("simplecil", "from site 2"): _both(73.12, 78.44),
        ("simplecil", "from site 3"): _both(84.01, 78.44),
        ("simplecil", "from site 4"): _both(81.35, 78.44),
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
