"""The script that Streamlit runs. Its one argument is the workspace."""

import sys
from pathlib import Path

from dashboard.screen.frame import show
from server.store import Workspace

show(Workspace(Path(sys.argv[1]) if len(sys.argv) > 1 else None))
