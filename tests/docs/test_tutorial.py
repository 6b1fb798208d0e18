"""Runs docs/tutorial.md as it is written, but on small pictures and the tiny backbone."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import tomli_w

import fedsim
from tests.helpers import ROOT, write_site

COLOUR_OF = {"benign": "green", "malignant": "red"}


def write_class_folders(site, labels, border):
    scratch = Path("scratch", site.name)
    rows = write_site(scratch, {COLOUR_OF[label]: 10 for label in labels}, border=border)
    for label in labels:
        (site / label).mkdir(parents=True)
        for row in (row for row in rows if row["label"] == COLOUR_OF[label]):
            shutil.copy(scratch / row["file"], site / label)


def test_the_tutorial_works_as_written(command, tiny, capsys):
    text = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "text":
            root = block.split()[0]
            for place, (site, inside) in enumerate(re.findall(r"\n  (\S+)((?:\n    \S+)+)", block)):
                labels = inside.replace("/", "").split()
                write_class_folders(Path(root, site), labels, border=200 * place)
            write_class_folders(Path("west"), labels, border=100)
            write_class_folders(Path("new-images"), labels, border=0)
        elif language == "toml":
            Path(root, "federation.toml").write_text(block + tomli_w.dumps({"settings": tiny}))
        elif language == "python":
            exec(block)
            assert "010.png malignant" in capsys.readouterr().out
        else:
            for line, _, file in (line.partition(" > ") for line in block.splitlines()):
                program, *arguments = shlex.split(line)
                result = command(*arguments)
                assert (program, result.code) == ("fedsim", 0), result.err
                if file:
                    Path(file).write_text(result.out)
    answers = list(csv.DictReader(Path("answers.csv").read_text().splitlines()))
    assert [row["label"] for row in answers] == [Path(row["file"]).parent.name for row in answers]
    assert len(answers) == len(list(Path("overlays").rglob("*.png"))) == 20
    assert "Sensitivity" in Path("west.html").read_text(encoding="utf-8")
    (row,) = fedsim.load_model("my-model-2").predict("west/benign/000.png")
    assert max(row["site_weights"], key=row["site_weights"].get) == "west"
