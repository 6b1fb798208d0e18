"""Whom the dashboard's server answers. Its look-ups of this machine's addresses are stand-ins."""

import socket

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.helpers import free_port, start_python

SERVE = """
from streamlit import net_util
from fedsim.cli import main
net_util.get_external_ip = net_util.get_internal_ip = lambda: print("looked up")
main()
"""


def admitted(port, host, origin=None):
    """Whether the page is served. Its WebSocket must agree."""
    headers = {"host": host} | ({"origin": origin} if origin else {})
    page = httpx.get(f"http://127.0.0.1:{port}/", headers=headers, trust_env=False, timeout=60)
    with socket.create_connection(("127.0.0.1", port)) as own:
        try:
            connect(f"ws://{host}/_stcore/stream", sock=own, origin=origin, open_timeout=60).close()
        except InvalidStatus:
            assert (page.status_code, "--name HOST" in page.text) == (403, True)
            return False
    assert page.status_code == 200
    return True


def test_it_answers_only_its_own_names_and_pages_and_looks_nothing_up():
    port, name = free_port(), "Results.example.org"
    with start_python("-c", SERVE, "dashboard", "--port", port, "--name", name) as process:
        try:
            assert any(f"http://127.0.0.1:{port}" in line for line in process.stdout)
            for host in (f"127.0.0.1:{port}", "localhost:9000", f"[::1]:{port}", name.lower()):
                assert admitted(port, host)
                assert admitted(port, host, f"https://{host}")
                for origin in ("http://other.example", "http://localhost:3000", "null"):
                    assert not admitted(port, host, origin)
            for host in (f"127.0.0.1:{port}", name.lower()):  # As proxies pass it on.
                for end in ("", ":8443", "."):
                    assert admitted(port, host, f"https://{name.lower()}{end}")
                assert not admitted(port, host, f"https://{name.lower()}.other.example")
            for host in (f"other.example:{port}", "localhost.other.example", "127.0.0.1.example"):
                assert not admitted(port, host)
                assert not admitted(port, host, f"http://{host}")
        finally:
            process.terminate()
            said = process.stdout.read()
    assert "looked up" not in said


@pytest.mark.parametrize("name", ["*", "*.example.org", ""])
def test_a_name_is_one_host(command, name):
    refused = command("dashboard", "--name", name)
    assert (refused.code, "one host name" in refused.err) == (2, True)
