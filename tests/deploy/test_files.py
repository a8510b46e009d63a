"""What can be checked of the containers and manifests with no Docker engine and no cluster."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution, requires
from pathlib import Path

import pytest

from benchmarks.server import server_process
from tests.postgres import free_port
from tests.serving import Client

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def test_hadolint():
    subprocess.run([Path(sys.executable).with_name("hadolint"), ROOT / "Dockerfile"], check=True)


@pytest.mark.parametrize("name", ["cpu/tokenmill.yaml", "gpu/patch.yaml", "inf2/patch.yaml"])
def test_manifests_fit_the_kubernetes_schemas(name):
    import kubernetes_validate
    import yaml

    manifests = yaml.safe_load_all((ROOT / "deploy/kubernetes" / name).read_text())
    assert {kubernetes_validate.validate(x, "1.33", strict=True) for x in manifests} == {"1.33"}


def test_the_neuron_extra_pins_the_whole_sdk():
    extra = [each for each in requires("tokenmill") if re.search("extra == .neuron", each)]
    pinned = {each.partition("==")[0] for each in extra}
    assert pinned == {"neuronx-cc", "torch-neuronx", "transformers", "transformers-neuronx"}


def instructions(stage):
    """Each instruction of one of the Dockerfile's stages, as (keyword, the rest)."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    body = re.search(rf"^FROM \S+ AS {stage}\n(.*?)(?=^FROM|\Z)", text, re.M | re.S)[1]
    return dict(re.findall(r"^([A-Z]+) (.*)", body, re.M))


def lend(venv, name):
    """Link one of this environment's packages into another, where pip then finds it installed."""
    package, (site,) = distribution(name), venv.glob("lib/*/site-packages")
    for top in {file.parts[0] for file in package.files} - {".."}:
        (site / top).symlink_to(package.locate_file(top))


def test_the_cpu_image_replayed_outside_the_checkout(checkpoint, tmp_path):
    wheel, base, cpu = map(instructions, ("wheel", "base", "cpu"))
    (build := tmp_path / "build").mkdir()
    for name in ("pyproject.toml", "constraints.txt", "README.md"):
        shutil.copy(ROOT / name, build)
    shutil.copytree(ROOT / "app", build / "app")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    lend(tmp_path / "venv", "torch")  # the image's own comes from an index that is not asked here
    variables = os.environ | {"PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}"}
    for command in (wheel["RUN"].replace("/build", str(build)), "rm -r app", cpu["RUN"]):
        subprocess.run(command, shell=True, cwd=build, env=variables, check=True)

    image = dict(pair.replace("=/", f"={tmp_path}/").split("=") for pair in base["ENV"].split())
    variables |= image | {"PORT": str(port := free_port()), "HOSTNAME": "0f3a9c", "API_KEY": "k"}
    probe = json.loads(base["HEALTHCHECK"].partition("CMD")[2])
    assert subprocess.run(probe, cwd=build, env=variables).returncode == 1
    options = {"command": json.loads(base["ENTRYPOINT"]), "environment": variables, "port": port}
    with (
        server_process(
            checkpoint("mistral"), backend="memory", memory_judge="none", **options
        ) as server,
        Client(server.url) as client,
    ):
        subprocess.run(probe, cwd=build, env=variables, check=True)
        client.headers.update({"authorization": "Bearer k", "host": "a.test"})
        assert client.details("tea.", memory_id="a")["memory"]["written"]
        for path in ("/playground", "/docs", "/docs/swagger-ui-bundle.js"):
            assert client.get(path).status_code == 200
        server.process.terminate()
        assert server.process.wait() == 0
    compiled = {path.name.partition(".")[0] for path in tmp_path.glob("cache/numba/**/*.nbc")}
    assert compiled & {"attention", "experts", "recurrent"} == {"attention"}  # only what it needs
    assert (tmp_path / "memories/memories.db").exists()
