"""What every worker needs. It is imported once, in the process that they are forked from."""

from fedsim.privacy.accountant import cost_of
from fedsim.settings.sections import DEFAULT_DELTA, DEFAULT_EPSILON
from sites.client import guarded  # noqa: F401

cost_of(DEFAULT_EPSILON, DEFAULT_DELTA)
