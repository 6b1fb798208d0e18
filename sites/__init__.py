"""Everything that touches patient data. Only `sites.imaging` is public."""

import fedsim  # noqa: F401  (switches off the libraries' telemetry before any of them loads)
