"""Between epsilon and the *cost* of a release, which adds up.

Every release is a sum with Gaussian noise, and costs (sensitivity / deviation)^2. Releases whose
costs add up to c are together exactly as private as one Gaussian with mu = sqrt(c) (Dong, Roth and
Su, 2022), even if each is chosen in the light of those before. Opacus turns mu into epsilon.
"""

import logging
import math
from functools import cache
from importlib import import_module
from types import ModuleType

_LEAST_MU, _MOST_MU = 1e-6, 30.0


@cache
def cost_of(epsilon: float, delta: float) -> float:
    """The most that releases may cost together under this guarantee."""
    from scipy.optimize import brentq  # Slow to load, and only a run with noise needs it.

    mu = brentq(lambda mu: _gdp().delta_eps_mu(eps=epsilon, mu=mu) - delta, _LEAST_MU, _MOST_MU)
    return float(mu) ** 2


def epsilon_of(cost: float, delta: float) -> float:
    if cost < _LEAST_MU**2 or _gdp().delta_eps_mu(eps=0, mu=math.sqrt(cost)) <= delta:
        return 0.0
    return float(_gdp().eps_from_mu(mu=math.sqrt(cost), delta=delta))


@cache
def _gdp() -> ModuleType:
    """Opacus loads torch, and would set up the program's logging unless that has a handler."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        return import_module("opacus.accountants.analysis.gdp")
    finally:
        logging.root.removeHandler(placeholder)
