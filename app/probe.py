"""The containers' health check, `python -m tokenmill.probe`. It exits with 0 when ready."""

import argparse
import os
import sys
from collections.abc import Sequence
from http.client import HTTPConnection, HTTPException

import psutil

_VARIABLES = ("SAGEMAKER_BIND_TO_PORT", "PORT")


def _port_flag(words: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--port", "-p", nargs="?")
    port: str | None = parser.parse_known_args(words)[0].port
    return port


def _servers_flag() -> str | None:
    """The `--port` of a server that has our environment, since an image's check has no flags."""
    for process in psutil.process_iter(["cmdline"]):
        words = [os.path.basename(word) for word in process.info["cmdline"] or ()]  # noqa: PTH119
        if "tokenmill" in words[:3] and (port := _port_flag(words)) not in (None, "0"):
            theirs = process.as_dict(["environ"])["environ"] or {}
            if all(theirs.get(name) == os.environ.get(name) for name in _VARIABLES):
                return port
    return None


def _status(port: str) -> int:
    connection = HTTPConnection("127.0.0.1", int(port), timeout=5)
    connection.request("GET", "/health")
    return connection.getresponse().status


def main() -> None:
    given = _port_flag(sys.argv[1:])
    port = given or next(filter(None, map(os.environ.get, _VARIABLES)), "8080")
    try:
        try:
            status = _status(port)
        except ConnectionRefusedError:
            if given or not (other := _servers_flag()):
                raise
            status = _status(port := other)
    except (OSError, HTTPException) as error:
        sys.exit(f"no answer on port {port}: {error}")
    sys.exit(status != 200)


if __name__ == "__main__":
    main()
