"""What SageMaker, Kubernetes and Ray need of us."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.serving import body, serve
from tokenmill import launcher
from tokenmill.errors import StartupError
from tokenmill.settings import Settings

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture
def mount(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "configure_logging", lambda *_: None)
    monkeypatch.setattr(launcher, "MOUNTED_MODELS", [tmp_path / "absent", tmp_path])
    return tmp_path


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model/config.json", "a folder down.*MODEL_ID=.*/model$"),
        ("snapshots/1f/config.json", "a folder down.*/snapshots/1f$"),
        ("model.tar.gz", "has model.tar.gz, but no config.json"),
    ],
)
def test_a_badly_packed_mount_stops_the_start(mount, file, message):
    (mount / "lost+found").mkdir()
    assert launcher.load_settings().model_id is None
    (mount / file).parent.mkdir(parents=True, exist_ok=True)
    (mount / file).touch()
    with pytest.raises(StartupError, match=message):
        launcher.load_settings()
    assert launcher.load_settings({"model_id": "named"}).model_id == "named"


@pytest.mark.slow
@pytest.mark.parametrize("locked", ["model.safetensors", "."])
def test_a_mount_that_cannot_be_read_is_called_that(checkpoint, tmp_path, locked):
    folder = shutil.copytree(checkpoint("mistral"), tmp_path / "model")
    (folder / locked).chmod(0)
    program = "from tokenmill import cli, launcher; import pathlib, sys\n"
    program += "launcher.MOUNTED_MODELS = [pathlib.Path(sys.argv.pop())]; cli.main()"
    bound_by_modes = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    command = [*bound_by_modes * (os.geteuid() == 0), sys.executable, "-c", program, "-p0", folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    (folder / locked).chmod(0o700)
    assert f"has no permission for {folder / locked};" in result.stderr


def test_a_key_passes_sagemaker_as_custom_attributes(checkpoint):
    with serve(checkpoint("mistral"), api_key="k") as client:

        def status(attributes):
            headers = {"X-Amzn-SageMaker-Custom-Attributes": attributes}
            return client.post("/invocations", json=body("tea"), headers=headers).status_code

        assert [status(each) for each in ("Bearer k", "Bearer x", "accept_eula=true")] == [
            200,
            401,
            401,
        ]


@pytest.mark.parametrize("name", ["cpu/tokenmill.yaml", "inf2/patch.yaml"])
def test_a_rollout_waits_for_as_long_as_a_start_may_take(name):
    spec = next(yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text()))["spec"]
    probe = spec["template"]["spec"]["containers"][0]["startupProbe"]
    assert (
        spec["progressDeadlineSeconds"] > probe.get("periodSeconds", 5) * probe["failureThreshold"]
    )


@pytest.mark.parametrize("name", ["gpu", "inf2"])
def test_a_rollout_needs_no_spare_accelerator(name):
    deployment = next(yaml.safe_load_all((DEPLOY / "kubernetes" / name / "patch.yaml").read_text()))
    assert deployment["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0


def test_ray_lets_overload_reach_our_429():
    (application,) = yaml.safe_load((DEPLOY / "ray-serve.yaml").read_text())["applications"]
    (deployment,) = application["deployments"]
    assert deployment["max_ongoing_requests"] > Settings().max_concurrent_requests
    assert deployment["max_queued_requests"] > 0


@pytest.mark.slow
def test_a_ray_replica_is_never_open_in_silence_nor_on_anothers_gpu(mount, monkeypatch, caplog):
    from tokenmill.ray_serve import replica_settings

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(StartupError, match=r"lacks API_KEY.*ray start"):
        replica_settings({"required_variables": ["API_KEY"]}, {})
    with pytest.raises(StartupError, match="api_keys, which is no setting"):
        replica_settings({"api_keys": "k"}, {})
    assert replica_settings({}, {"CPU": 2, "GPU": 1}).threads == 2
    assert ("has no API_KEY" in caplog.text, os.environ["CUDA_VISIBLE_DEVICES"]) == (True, "1")
    monkeypatch.setenv("API_KEY", "k")
    assert replica_settings({"required_variables": ["API_KEY"]}, {"CPU": 2}).api_key
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
