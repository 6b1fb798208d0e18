"""Which subgroups of a site's cases are large enough for their counts to leave it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FEWEST_IN_GROUP, FEWEST_PATIENTS_IN_GROUP = 10, 3


def large_groups(
    values: NDArray[np.str_], patients: NDArray[Any], floor: int
) -> dict[str, NDArray[np.bool_]]:
    """The cases with each value that may be reported. `floor` can raise the fewest patients."""

    def large(members: NDArray[np.bool_]) -> bool:
        enough = len(np.unique(patients[members])) >= max(floor, FEWEST_PATIENTS_IN_GROUP)
        return enough and int(members.sum()) >= FEWEST_IN_GROUP

    groups = {value: values == value for value in np.unique(values).tolist() if value}
    groups = {value: members for value, members in groups.items() if large(members)}
    rest = ~np.isin(values, list(groups))
    if groups and rest.any() and not large(rest):  # The site's totals would give the rest away.
        del groups[min(groups, key=lambda value: groups[value].sum())]
    return groups
