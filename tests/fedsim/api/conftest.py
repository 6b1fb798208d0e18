import pandas as pd
import pytest


@pytest.fixture
def namesakes(federation):
    """The federation's three tables as one, with paths from the working folder."""
    parts = [
        pd.read_csv(federation / site / "labels.csv", dtype=str).assign(site=site)
        for site in ("north", "east", "central")
    ]
    table = pd.concat(parts, ignore_index=True)
    return table.assign(file="trio/" + table["site"] + "/" + table["file"])


@pytest.fixture
def table(namesakes):
    """With no id at two sites."""
    return namesakes.assign(patient_id=namesakes["site"].str[0] + namesakes["patient_id"])
