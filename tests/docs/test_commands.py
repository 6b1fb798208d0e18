"""Follows each page of the manual from top to bottom, as it is written."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, Block, blocks, prose, read
from tests.docs.reader import Reader
from tests.helpers import write_masked_federation, write_site, write_table

DIAGNOSES = {"green": "benign", "red": "malignant"}
USING_A_MODEL = "docs/use-model.md"
TRAIN = "fedsim run --data hospitals --set positive=malignant"
BEFOREHAND = {
    "docs/read-results.md": [f"{TRAIN} --set split.test=0.45"],  # Enough patients to judge.
    USING_A_MODEL: [TRAIN],
    "docs/keep-current.md": [TRAIN],
    "docs/reference/splits.md": [TRAIN],
    "docs/reference/onnx.md": [TRAIN],
    "docs/reference/models.md": [
        "fedsim run --data hospitals --set zero_shot.model={clip}",
        "fedsim export --to my-model",
    ],
    "docs/privacy.md": ["fedsim deploy init trial --address localhost:8443 --data hospitals"],
}
"""What a page takes its reader to have done already."""


def write_hospital(folder, border, table=False):
    rows = write_site(folder, dict.fromkeys(DIAGNOSES, 20), "2019-05-31", border, sex="F")
    rows = [row | {"label": DIAGNOSES[row["label"]]} for row in rows]
    if table:
        write_table(folder / "labels.csv", rows)
        return
    for number, row in enumerate(rows):
        (folder / row["label"]).mkdir(exist_ok=True)
        (folder / row["file"]).rename(folder / row["label"] / f"patient{border + number}_left.png")
    (folder / "images").rmdir()
    (folder / "labels.csv").unlink()


@pytest.fixture
def reader(command, tiny):
    return Reader(command, tiny)


@pytest.fixture
def follow(reader, request):
    """Lays out the folders that the manual speaks of, and follows one page."""
    write_hospital(Path("hospitals/north"), border=0, table=True)
    write_hospital(Path("hospitals/south"), border=200)
    write_hospital(Path("west"), border=100)
    reader.save("hospitals/federation.toml", 'order = ["north", "south"]')
    shutil.copytree("hospitals/north/images", "new-images")
    outlines = write_masked_federation(Path("outlines")) / "federation.toml"
    reader.save(str(outlines), outlines.read_text())

    def send_the_kit():
        if Path("trial/kits/north").exists() and not Path("kit").exists():
            shutil.copytree("trial/kits/north", "kit")

    def follow(page):
        for line in BEFOREHAND.get(page, ()):
            clip = request.getfixturevalue("tiny_clip").as_posix() if "{clip}" in line else ""
            reader.type(shlex.split(line.format(clip=shlex.quote(clip))))
        for block in blocks(page):
            send_the_kit()
            reader.follow(block)

    return follow


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page != USING_A_MODEL],
)
def test_a_page_works_as_written(follow, page):
    follow(page)


@pytest.mark.slow
def test_using_a_model_gives_what_its_page_promises(follow):
    follow(USING_A_MODEL)
    answers = list(csv.DictReader(Path("answers.csv").read_text().splitlines()))
    assert [row["label"] for row in answers] == ["benign"] * 20 + ["malignant"] * 20
    assert len(list(Path("overlays").rglob("*.png"))) == 40
    assert "Sensitivity" in Path("west.html").read_text(encoding="utf-8")
    assert Path("my-model/MODEL_CARD.md").exists()


@pytest.mark.parametrize("page", PAGES)
def test_commands_within_sentences_have_the_options_named(reader, page):
    for mention in re.findall(r"`fedsim ([a-z][^`]*)`", prose(page)):
        words = mention.split()
        name = words[: 2 if words[0] in ("deploy", "site", "runs") else 1]
        usage = reader.parse([*(word for word in name if word[0] != "-"), "--help"])
        assert set(re.findall(r"--[\w-]+", mention)) <= set(re.findall(r"--[\w-]+", usage)), mention


def test_the_manual_lists_every_command(reader):
    listing = reader.parse(["--help"]).partition("Commands:")[2]
    names = re.findall(r"^  ([a-z-]+)  ", listing, re.M)
    assert "run" in names
    assert all(f"`fedsim {name}`" in read("docs/reference/commands.md") for name in names)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("sh", "fedsim runs --jason"),
        ("sh", "fedsim check nowhere"),
        ("sh", "fedsim dashboard --prot 1"),
        ("sh", "fedsim dashboard --port many"),
        ("sh", "fedsim site serve"),
        ("sh", "fedsim run --superlink trial --set train.epoch=1"),
        ("sh", "docker compose exec dashboard fedsim report --jason"),
        ("sh", "docker compose exec nobody fedsim report"),
        ("sh", "docker compose up --built"),
        ("sh", "make tests"),
        ("sh", "pip install --no-such-option ."),
        ("sh", "python benchmarks/accuracy.py 1 --size 2"),
        ("sh", "python benchmarks/returns.py cost DIR --scratch DIR --presets quick"),
        ("sh", "unknown-program"),
        ("console", "Never printed"),
        ("text", "fedsim run"),
        ("", "fedsim run"),
    ],
)
def test_a_mistake_in_the_manual_is_noticed(reader, language, text):
    with pytest.raises(AssertionError):
        reader.follow(Block(language, text, None))
