from datetime import date

import pytest

from fedsim.errors import InputError
from sites.catalogue.federation import read_federation
from sites.catalogue.survey import list_cases
from tests.helpers import write_table


def make(folder, toml="", *files):
    for file in files or ("b/x/1.png", "a/x/1.png"):
        (folder / "data" / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / "data" / file).touch()
    (folder / "data" / "federation.toml").write_text(toml, encoding="utf-8")
    return read_federation(folder / "data")


def test_sites_are_the_sub_folders_without_clutter(tmp_path):
    federation = make(tmp_path, "", "b/x/1.png", "a/x/1.png", ".git/1", "__MACOSX/a/1", "notes.txt")
    assert [site.name for site in federation.sites] == ["a", "b"]


def test_a_site_entry_gives_path_date_columns_and_aliases(tmp_path):
    write_table(tmp_path / "far" / "labels.csv", [{"Picture": "1.png", "dx": " MEL"}])
    toml = """
        aliases = {Mel = "Melanoma"}
        [sites."St. Brindle"]
        path = "../far"
        joined = 2019
        columns = {file = "Picture", label = "dx"}
    """
    site = make(tmp_path, toml).sites[0]
    assert (site.name, site.joined) == ("St. Brindle", date(2019, 1, 1))
    assert [(case.file, case.label) for case in list_cases(site)] == [("1.png", "melanoma")]


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("order = [", "not valid TOML"),
        ("oder = []", "oder is not a known key"),
        ('order = ["a"]', "leaves out b"),
        ('order = ["a", "b", "a"]', "'a' 2 times"),
        ('order = ["a", "b", "c"]', "names 'c'"),
        ("[sites.c]", "is not a folder"),
        ('sites.a.joined = "spring"', "is not a date"),
        ("sites.a.joined = 9999-12-31", "a placeholder"),
        ('sites.a.encoding = "ansi-ish"', "is no encoding"),
        ('aliases = {01 = "a", 1 = "b"}', "both 'a' and 'b'"),
        ('sites.a.joined = "01/02/2024"', "is an ambiguous date"),
    ],
)
def test_a_bad_federation_file_is_explained(tmp_path, toml, message):
    with pytest.raises(InputError, match=message):
        make(tmp_path, toml)


def test_class_folders(tmp_path):
    files = ("a/Benign/1.png", "a/benign /deep/2.JPG", "a/Cyst/._1.png", "a/Cyst/3.jpeg", "a/x.txt")
    cases = list_cases(make(tmp_path, "", *files).sites[0])
    assert sorted(case.label for case in cases) == ["benign", "benign", "cyst"]


def test_masks_and_clutter_are_never_images(tmp_path):
    images = ["cyst/a (1).png", "cyst/b.png", "cyst/skin_lesion.png"]
    others = ["cyst/a (1)_mask.png", "cyst/a (1)_mask_1.png", "cyst/b_tumor.png", "masks/b.png"]
    others += ["cyst/Masks/b.png", "cyst/.DS_Store", "cyst/Thumbs.db", "cyst/README"]
    cases = list_cases(make(tmp_path, "", *(f"a/{file}" for file in images + others)).sites[0])
    assert [case.file for case in cases] == images


def test_class_folders_inside_split_folders(tmp_path):
    cases = list_cases(make(tmp_path, "", "a/train/x/1.png", "a/Test/y/1.png").sites[0])
    assert {(case.split, case.label) for case in cases} == {("train", "x"), ("test", "y")}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a/1.png"], "neither a labels.csv nor class folders"),
        (["a/1.png", "a/x/2.png"], "in no class folder"),
        (["a/images/1.png"], "no labels"),
        ([f"a/Patient {n}/x/1.png" for n in "123"], "named for patients"),
        (["a/train/x/1.png", "a/extra/1.png"], "split folders beside others"),
        (["labels.csv", "images/1.png"], "it is one site"),
    ],
)
def test_layouts_without_labels_are_explained(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        list_cases(make(tmp_path, "", *files).sites[0])


def test_the_splits_of_one_site_are_not_taken_for_sites(tmp_path):
    for split in ("Train", "test"):
        (tmp_path / "site" / split).mkdir(parents=True)
    with pytest.raises(InputError, match="so it is one site"):
        read_federation(tmp_path / "site")


def test_a_workspace_or_cache_among_the_sites_is_no_site(federation, simulate):
    report = simulate(federation, workspace=federation / "results", cache=federation / "kept")
    assert report["order"] == ["north", "east", "central"]


@pytest.mark.parametrize("name", ["Federation.toml", "federation.TOML", "federation.toml.txt"])
def test_the_federation_file_is_read_as_an_editor_named_and_saved_it(tmp_path, name):
    make(tmp_path)
    (tmp_path / "data" / "federation.toml").unlink()
    (tmp_path / "data" / name).write_text('order = ["b", "a"]', encoding="utf-16")
    assert [site.name for site in read_federation(tmp_path / "data").sites] == ["b", "a"]


@pytest.mark.parametrize(
    "name", ["federation (1).toml", "fedration.toml", "federation.txt", "a/federation.toml"]
)
def test_a_federation_file_that_would_not_be_read_is_refused(tmp_path, name):
    make(tmp_path)
    (tmp_path / "data" / "federation.toml").rename(tmp_path / "data" / name)
    with pytest.raises(InputError, match="would not be read"):
        read_federation(tmp_path / "data")


def test_a_sites_own_aliases_overrule_the_federations(tmp_path):
    sites = make(tmp_path, 'aliases.x = "cyst"\nsites.b.aliases.X = "mass"').sites
    assert {site.name: list_cases(site)[0].label for site in sites} == {"a": "cyst", "b": "mass"}
