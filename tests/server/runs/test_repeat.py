import json

from server.store.workspace import Workspace


def test_a_run_is_repeated_from_its_report_only_on_the_same_data(
    command, unbroken, federation, tmp_path, workspace
):
    (tmp_path / "report.json").write_text(json.dumps(unbroken.report))
    again = command("repeat", "report.json", "--data", federation, "--device", "cpu")
    assert (again.code, "Every score equals" in again.err) == (0, True)
    assert "leave out 'seed'" in command("repeat", "--set", "seed=1").err
    (federation / "north/labels.csv").write_text(
        (federation / "north/labels.csv").read_text().replace(",red,", ",green,", 1)
    )
    refused = command("repeat", "--device", "cpu")
    assert (refused.code, "or split at north are not those" in refused.err) == (2, True)
    assert len(Workspace(workspace).run_ids()) == 1
