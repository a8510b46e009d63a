"""Ray Serve on this machine, from the shipped config file, for a benchmark and a test.

Ray looks up outside addresses when it starts, so it only runs where loopback is all there is.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from secrets import token_hex

import httpx
import psutil
import yaml

CONFIG = Path(__file__).parents[1] / "deploy/ray-serve.yaml"
URL = "http://127.0.0.1:8080"
# A prefix that runs a command, as root, with its own network and processes.
ISOLATED = (
    *("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
)
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}


def is_isolated() -> bool:
    return [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


@contextmanager
def ray_serve(replicas: Mapping[str, int], **settings: object) -> Iterator[None]:
    """An application under each route prefix, with that many one-thread replicas."""
    if not is_isolated():
        raise RuntimeError("run this under ISOLATED")
    config = yaml.safe_load(CONFIG.read_text())
    (shipped,) = config["applications"]
    config["applications"] = []
    for number, (prefix, count) in enumerate(replicas.items()):
        application = deepcopy(shipped) | {"name": f"app{number}", "route_prefix": prefix}
        application["args"] = settings
        (deployment,) = application["deployments"]
        deployment["autoscaling_config"] |= {"min_replicas": count, "max_replicas": count}
        deployment["ray_actor_options"]["num_cpus"] = 0.5  # three must fit on two cores
        config["applications"].append(application)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "serve.yaml")).write_text(yaml.safe_dump(config))
        variables = os.environ | _QUIET | {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": token_hex()}
        ray, serve = (Path(sys.executable).with_name(name) for name in ("ray", "serve"))
        head = ["--head", "--include-dashboard=false", "--num-cpus=2", "--disable-usage-stats"]
        subprocess.run([ray, "start", *head], env=variables, check=True, stdout=sys.stderr)
        # Ray's processes end with the namespace.
        subprocess.Popen([serve, "run", path], env=variables, stdout=sys.stderr)
        for prefix, count in replicas.items():
            wait_for_replicas(prefix, count)
        yield


def wait_for_replicas(prefix: str, count: int, seconds: float = 300) -> dict[str, str]:
    """Each replica's metrics, by the time that it made them."""
    deadline, seen = time.monotonic() + seconds, dict[str, str]()
    while len(seen) < count:
        if time.monotonic() > deadline:
            raise RuntimeError(f"{len(seen)} of {count} replicas answer")
        with suppress(httpx.TransportError):
            text = httpx.get(f"{URL}{prefix.rstrip('/')}/metrics", timeout=30).text
            # A process's start time counts in ticks of 10 ms, which two replicas can share.
            if start := re.search(r"^tokenmill_requests_created (.*)", text, re.M):
                seen[start[1]] = text
        time.sleep(0.1)
    return seen
