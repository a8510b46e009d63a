"""The dashboard and the alerts, against a real server and a real Prometheus."""

import json
import re
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.postgres import free_port
from tests.serving import body, wait_until

FOLDER = Path(__file__).parents[2] / "deploy/monitoring"
ALERTS = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def keep_busy(client):
    client.generate("tea")
    client.post("/generate", json=body("tea", top_p=7))


def test_every_name_is_among_the_metrics(small):
    keep_busy(small)
    used = {*re.findall(r"tokenmill_\w+", " ".join([*QUERIES, *(x["expr"] for x in ALERTS)]))}
    assert len(used) > 10
    assert used <= {*re.findall(r"^\w+", small.get("/metrics").text, re.M)}


@pytest.mark.slow
def test_every_panel_gets_data(small, tmp_path):
    targets = [{"targets": [small.url.removeprefix("http://")]}]
    scraping = {"job_name": "tokenmill", "scrape_interval": "1s", "static_configs": targets}
    (config := tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scraping]}))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={config}", f"--web.listen-address={address}"]

    def has_data(query):
        keep_busy(small)
        query = query.replace("$job", ".*").replace("$__rate_interval", "1m")
        try:
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
        except httpx.TransportError:
            return False
        assert reply.status_code in (200, 503), reply.text
        series = reply.json()["data"]["result"] if reply.is_success else []
        return series and series[0]["value"][1] != "NaN"

    with subprocess.Popen(["prometheus", *flags, f"--storage.tsdb.path={tmp_path}"]) as process:
        try:
            for query in QUERIES:
                wait_until(lambda query=query: has_data(query))
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("troubled", [False, True])
def test_alerts_fire_in_trouble_and_only_then(tmp_path, troubled):
    series = {
        "tokenmill_queue_length{}": f"{3 * troubled}x30",
        "tokenmill_kv_cells{}": "100x30",
        "tokenmill_kv_cells_used{}": f"{95 if troubled else 50}x30",
        "tokenmill_requests_total{}": "0+100x30",
        'tokenmill_failures_total{kind="validation"}': "0+20x30",
        'tokenmill_failures_total{kind="overloaded"}': f"0+{10 if troubled else 1}x30",
    }
    for name in ("time_to_first_token", "inter_token"):
        for edge, count in (("0.1", 50 if troubled else 100), ("60", 100), ("+Inf", 100)):
            series[f'tokenmill_{name}_seconds_bucket{{le="{edge}"}}'] = f"0+{count}x30"
    firing = 'count(ALERTS{alertstate="firing"}) or vector(0)'
    expected = [{"labels": "{}", "value": len(ALERTS) * troubled}]
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": firing, "eval_time": "25m", "exp_samples": expected}],
    }
    suite = {"rule_files": [str(FOLDER / "alerts.yml")], "tests": [test]}
    (path := tmp_path / "test.yml").write_text(json.dumps(suite))
    subprocess.run(["promtool", "test", "rules", path], check=True)
