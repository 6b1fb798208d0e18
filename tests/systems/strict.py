"""Run fedsim's commands, given as JSON, in one process that keeps Windows' rules for files.

An open or mapped file is neither removed nor replaced. On Windows the system sees to that itself.
"""

import json
import re
import sys
import traceback
import warnings
from pathlib import Path

import psutil

from fedsim import cli

REFUSED, WRITTEN = [], set()


def in_use():
    mapped = re.findall(
        f" ({re.escape(str(Path.cwd()))}/.*)", Path("/proc/self/maps").read_text("utf-8")
    )
    return {*mapped, *(each.path for each in psutil.Process().open_files())}


def place(name, folder=-1):
    """`folder` is the descriptor that a name may start from."""
    return str(Path("." if folder == -1 else f"/proc/self/fd/{folder}", name).resolve())


def watch(event, arguments):
    match event, arguments:
        case "os.remove", (name, folder):
            changed = {place(name, folder)}
        case "os.rename", (source, target, *_):
            changed = {place(source), place(target)}
            WRITTEN.update(changed)
        case _:
            return
    if any(
        "filelock" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())
    ):
        return  # It has other code for Windows.
    if held := [f for f in in_use() if any(Path(f).is_relative_to(each) for each in changed)]:
        REFUSED.extend(held)
        raise PermissionError(13, "The file is being used", held[0])


if __name__ == "__main__":
    ours = r"(dashboard|fedsim|server|sites)\b"
    warnings.filterwarnings("error", category=EncodingWarning, module=ours)
    if sys.platform == "linux":
        sys.addaudithook(watch)
    for words in json.loads(sys.argv[1]):
        if "RUN" in words:
            words[words.index("RUN")] = min(Path("workspace/runs").iterdir()).name
        sys.argv = ["fedsim", *words]
        try:
            cli.main()
        except SystemExit as stop:
            if stop.code:
                raise
    Path("seen.json").write_text(json.dumps([REFUSED, [*WRITTEN]]), encoding="utf-8")
