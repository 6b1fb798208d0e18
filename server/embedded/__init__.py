"""The embedded runtime: this process plays the server and every site.

It is the one part of the server that may import `sites`. The two still meet only in messages.
"""

from server.embedded.keeping import (
    find_journal,
    forget_run,
    has_erased,
    read_statistics,
    taught_by_erased,
    training_again,
    vault,
)
from server.embedded.reach import Reach, reach_of
from server.embedded.runtime import Embedded

__all__ = [
    "Embedded",
    "Reach",
    "find_journal",
    "forget_run",
    "has_erased",
    "reach_of",
    "read_statistics",
    "taught_by_erased",
    "training_again",
    "vault",
]
