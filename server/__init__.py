"""The server: it schedules the sites and combines what they send, and never sees an image."""

import fedsim  # noqa: F401  (switches off the libraries' telemetry before any of them loads)
