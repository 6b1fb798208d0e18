"""Start Streamlit in this process, by default on loopback, with its outside calls off."""

import socket
from pathlib import Path

from streamlit.web import bootstrap

from fedsim.errors import InputError
from server.store.workspace import Workspace

_ADDRESS = "127.0.0.1"


def serve(workspace: Workspace, port: int, address: str = _ADDRESS) -> None:
    with socket.socket() as probe:
        if probe.connect_ex((_ADDRESS, port)) == 0:
            raise InputError(f"Port {port} is in use. Choose another with --port.")
    options = {
        "server.address": address,
        "server.port": port,
        "server.headless": True,
        "server.fileWatcherType": "none",
        "server.corsAllowedOrigins": [f"http://{host}:{port}" for host in (_ADDRESS, "localhost")],
        "browser.serverAddress": _ADDRESS,
        "browser.gatherUsageStats": False,
        "client.toolbarMode": "viewer",
        "runner.postScriptGC": False,  # It would run at each look at the workspace.
        "client.showErrorLinks": False,
        "theme.light.primaryColor": "#33669A",
        "theme.dark.primaryColor": "#77AADD",
    }
    bootstrap.load_config_options(options)
    bootstrap.run(str(Path(__file__).with_name("app.py")), False, [str(workspace.folder)], options)
