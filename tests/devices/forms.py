"""Every way in which a built-in method can run."""

from fedsim.methods.registry import METHODS, PRIVATE

PLAIN = {
    f"{method}-{task}": {"method": method, "task": task}
    for method, tasks in METHODS.items()
    for task in tasks
}
NOISY = {
    f"{method}-{task}-private": {"method": method, "task": task, "privacy.epsilon": 8}
    for method, tasks in PRIVATE.items()
    for task in tasks
}
