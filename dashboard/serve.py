"""Start Streamlit in this process, by default on loopback, with its outside calls off."""

import ipaddress
import socket
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import streamlit as st
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from fedsim.errors import InputError
from server.store import Workspace

_ADDRESS = "127.0.0.1"
_REFUSAL = (
    "This dashboard answers only its own pages, under its own address. "
    "To open it under another name, start it with: fedsim dashboard --name HOST\n"
)


def serve(
    workspace: Workspace, port: int, address: str = _ADDRESS, names: Sequence[str] = ()
) -> None:
    """`names` are further host names that a browser may reach it under."""
    named = set()
    for name in names:
        if not (host := _host(name)) or "*" in host:
            raise InputError(f"--name needs one host name, such as fedsim.example.org: '{name}'.")
        named.add(host)
    with socket.socket() as probe:
        if probe.connect_ex((_ADDRESS, port)) == 0:
            raise InputError(f"Port {port} is in use. Choose another with --port.")
    origins = [f"http://{host}:{port}" for host in (_ADDRESS, "localhost")]
    options = {
        "server.address": address,
        "server.port": port,
        "server.headless": True,
        "server.fileWatcherType": "none",
        "browser.serverAddress": _ADDRESS,
        "browser.gatherUsageStats": False,
        "client.toolbarMode": "viewer",
        "runner.postScriptGC": False,  # It would run at each look at the workspace.
        "client.showErrorLinks": False,
        "theme.light.primaryColor": "#33669A",
        "theme.dark.primaryColor": "#77AADD",
    }
    script = str(Path(__file__).with_name("app.py"))
    sys.argv = [script, str(workspace.folder)]
    guard = Middleware(OwnPagesOnly, {"localhost", _host(address), *named} - {""}, origins, named)
    st.App(script, middleware=[guard]).run(config=options)


class OwnPagesOnly:
    """Refuses a request for a name that is not ours, and one that another site's page makes.

    Any site can point its own name at this machine, and then read the answers as its own. It cannot
    do so with an IP address. Streamlit's `server.allowedHosts` guards only the WebSocket, and its
    check of a foreign Origin asks a service outside for this machine's address. So it is
    never shown an Origin.

    A proxy may pass on another Host than the browser asked for, so the pages of the `named` hosts
    are ours on any port.
    """

    def __init__(
        self, app: ASGIApp, hosts: Collection[str], origins: Collection[str], named: Collection[str]
    ) -> None:
        self._app, self._hosts, self._origins, self._named = app, hosts, origins, named

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan":
            if not self._admits(headers := MutableHeaders(scope=scope)):
                is_page = scope["type"] == "http"
                app = PlainTextResponse(_REFUSAL, 403) if is_page else WebSocketClose()
            del headers["origin"]
        await app(scope, receive, send)

    def _admits(self, headers: Headers) -> bool:
        asked = headers.get("host", "")
        own = {None, f"http://{asked}", f"https://{asked}", *self._origins}
        host, origin = _host(asked), headers.get("origin")
        is_ours = origin in own or _host(origin or "") in self._named
        return is_ours and (host in self._hosts or _is_ip_address(host))


def _host(text: str) -> str:
    """Of a URL or HOST[:PORT], in lower case. Empty if it has none."""
    try:
        return (urlsplit(text if "://" in text else f"//{text}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
