"""Real programs on loopback. A program's processes are known by a random mark that they inherit."""

import os
import re
import secrets
import select
import signal
import socket
import socketserver
import ssl
import subprocess
import sysconfig
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.helpers import ROOT

PATIENCE = 400


def wait_for(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"Waited {seconds} s for {what}.")
        time.sleep(0.1)
    return result


class Program:
    def __init__(self, folder, *arguments, **environment):
        self.folder, self.log = folder, folder / "stderr.log"
        self._arguments, scripts = [*map(str, arguments)], sysconfig.get_path("scripts")
        self._mark = secrets.token_hex(16)
        self._environment = {
            **{k: v for k, v in os.environ.items() if not re.match("(?i)FEDSIM_|.*_PROXY$", k)},
            "PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "TEST_PROGRAM": self._mark,
            "FEDSIM_CACHE": str(folder / "cache"),
            "FLWR_HOME": str(folder / "flower"),
            **{name: str(value) for name, value in environment.items()},
        }
        folder.mkdir(parents=True)
        self.start()

    def start(self):
        with (self.folder / "stdout.log").open("ab") as out, self.log.open("ab") as err:
            self.process = subprocess.Popen(
                self._arguments, stdout=out, stderr=err, cwd=self.folder, env=self._environment
            )

    @property
    def out(self):
        return (self.folder / "stdout.log").read_text(encoding="utf-8")

    @property
    def err(self):
        return self.log.read_text(encoding="utf-8")

    def wait(self, code=0):
        assert self.process.wait(PATIENCE) == code, self.err + self.out
        return self

    def wait_to_say(self, text, times=1):
        wait_for(lambda: self.err.count(text) >= times or self.process.poll() is not None, text)
        assert self.err.count(text) >= times, self.err

    def family(self, command=""):
        """The ids of the process and all that it started, orphans included."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                ours = f"TEST_PROGRAM={self._mark}".encode() in (process / "environ").read_bytes()
                if ours and command.encode() in (process / "cmdline").read_bytes():
                    found.append(int(process.name))
        return found

    def kill_all(self):
        """As a power cut would."""
        while family := self.family():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in family:
                    with suppress(ProcessLookupError):
                        os.kill(process, number)
        self.process.wait()

    def stop(self, number=signal.SIGTERM):
        """Signal the first process alone. None of the others may stay."""
        self.process.send_signal(number)
        self.process.wait(PATIENCE)
        wait_for(lambda: not self.family(), f"the processes of {self.folder.name} to end")


class Tap:
    """Stands before a deployment's public port with its certificate, and keeps all that sites send.

    A piece for which `swallow` is true never arrives, and sets `swallowed`. `cut` gets a call's
    name, a piece, and whether that is of the answer: if true, the connection closes in its place.
    While `down` is true, so does each new one, in its TLS handshake.
    """

    def __init__(self):
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.port = self._socket.getsockname()[1]
        self.streams, self.swallow, self.swallowed = [], lambda _: False, threading.Event()
        self.cut, self.down = lambda *_: False, lambda: False

    def forward(self, deployment, port):
        front = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        front.load_cert_chain(deployment / "server.crt", deployment / "server.key")
        back = ssl.create_default_context(cafile=deployment / "ca.crt")
        threading.Thread(target=self._accept, args=(front, back, port), daemon=True).start()

    def close(self):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self, *arguments):
        with suppress(OSError):
            while True:
                site = self._socket.accept()[0]
                threading.Thread(target=self._relay, args=(site, *arguments), daemon=True).start()

    def _relay(self, plain, front, back, port):
        if self.down():
            plain.recv(1 << 16)
            plain.close()
            return
        self.streams.append(stream := bytearray())
        call = ""
        with (
            suppress(OSError),
            front.wrap_socket(plain, server_side=True) as site,
            back.wrap_socket(
                socket.create_connection(("127.0.0.1", port)), server_hostname="127.0.0.1"
            ) as server,
        ):
            for end in (site, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while True:
                for source in select.select([site, server], [], [])[0]:
                    source.setblocking(False)
                    try:
                        piece = source.recv(1 << 16)
                    except ssl.SSLWantReadError:
                        continue
                    finally:
                        source.setblocking(True)
                    if begun := re.match(rb"POST /v1/fleet/(\S+)", piece):
                        call = begun[1].decode()
                    if not piece or self.cut(call, piece, source is server):
                        return
                    if source is server:
                        site.sendall(piece)
                    elif self.swallow(piece):
                        self.swallowed.set()
                    else:
                        stream += piece
                        server.sendall(piece)


class Proxy(socketserver.ThreadingTCPServer):
    """A hospital's way out: it tunnels to one port on loopback, and notes what it is asked for."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        self.target, self.asked = port, set()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.asked.add(" ".join(self.rfile.readline().decode().split()[:2]))
        while self.rfile.readline().strip():
            pass
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.connection: far, far: self.connection}
            while True:
                for source in select.select(other, [], [])[0]:
                    if not (piece := source.recv(1 << 16)):
                        return
                    other[source].sendall(piece)
