"""A real PostgreSQL for the tests alone, on a socket in a temporary folder."""

import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import pytest


@contextmanager
def running_postgres():
    """Yields the folder of its socket."""
    if os.name == "nt":
        pytest.skip("It is started on a Unix socket, as a POSIX user.")
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    if not found:
        pytest.fail("Install PostgreSQL's server programs: initdb is not on the PATH.")
    programs = Path(found).resolve().parent
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    with TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "--pgdata", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--username=fedsim", "--auth=trust", "--encoding=UTF8", "--no-locale", "-N")
        run("pg_ctl", "start", "--log=log", "-o", f"-F -c listen_addresses= -k {folder}")
        try:
            yield folder
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


def new_database(socket):
    name = f"test_{secrets.token_hex(4)}"
    with psycopg.connect(host=socket, user="fedsim", dbname="postgres", autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
    return f"postgresql+psycopg://fedsim@/{name}?host={socket}"
