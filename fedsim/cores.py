"""How much of the processor this process has."""

from functools import cache


@cache
def usable_cores() -> int:
    """Those that its affinity and a container's or a batch job's quota leave it."""
    from loky import cpu_count

    return int(cpu_count())
