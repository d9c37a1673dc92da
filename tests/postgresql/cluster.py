"""A throwaway PostgreSQL on loopback."""

import contextlib
import glob
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import free_port

MISSING = "PostgreSQL is not installed (on Debian: apt-get install postgresql)"

# The shell reads from a pipe, so the database also stops when its parent is killed.
_UNTIL_A_LINE_IS_READ = '"$@" & read -r _; kill -QUIT $!; wait'


def find_programs():
    """The folder of PostgreSQL's programs, or None."""
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    initdb = shutil.which("initdb", path=os.pathsep.join([*debian, os.environ.get("PATH", "")]))
    return initdb and Path(initdb).resolve().parent


@contextlib.contextmanager
def running_cluster():
    """Start an empty database, and give its URL."""
    if not (programs := find_programs()):
        raise RuntimeError(MISSING)
    port, password = free_port(), secrets.token_hex()
    with tempfile.TemporaryDirectory(prefix="postgresql") as name:
        folder, options = Path(name), {"cwd": name, "start_new_session": True}
        (folder / "password").write_text(password)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            options["user"] = "nobody"
            for path in (folder, folder / "password"):
                shutil.chown(path, "nobody")
        initdb = [programs / "initdb", "data", "--no-sync", "--encoding=UTF8", "--locale=C"]
        login = ["--username=tests", "--auth=password", "--pwfile=password"]
        subprocess.run([*initdb, *login], check=True, stdout=subprocess.DEVNULL, **options)

        postgres = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port)]
        command = ["sh", "-c", _UNTIL_A_LINE_IS_READ, "sh", *postgres, "-k", "", "--fsync=off"]
        with (folder / "log").open("wb") as log:
            shell = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log, **options)
        try:
            is_ready = [programs / "pg_isready", "--quiet", "-h", "127.0.0.1", "-p", str(port)]
            deadline = time.monotonic() + 60
            while subprocess.run(is_ready).returncode:
                if time.monotonic() > deadline:
                    raise RuntimeError(f"PostgreSQL did not start:\n{(folder / 'log').read_text()}")
                time.sleep(0.05)
            yield f"postgresql://tests:{password}@127.0.0.1:{port}/postgres?sslmode=disable"
        finally:
            shell.communicate(b"\n")


def run_sql(url, statements):
    """The rows of the result, as lists of text."""
    psql = [find_programs() / "psql", "--no-psqlrc", "-qAt", "-v", "ON_ERROR_STOP=1", url]
    psql += ["--field-separator=\x1f", "--record-separator-zero"]
    output = subprocess.run(psql, input=statements, stdout=subprocess.PIPE, text=True, check=True)
    return [row.split("\x1f") for row in output.stdout.split("\0")[:-1]]
