"""A real uvicorn server on a thread of the test's process, and a client that checks its replies."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tokenmill.cli.serve import Server
from tokenmill.settings import Settings

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CANARY = {"temperature": 0, "max_new_tokens": 2, "use_memory": False}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def user(text):
    return [{"role": "user", "content": text}]


def events(response):
    lines = [line for line in response.text.split("\n\n") if line]
    assert all(line.startswith("data: ") for line in lines), response.text
    return [line[6:] if line == "data: [DONE]" else json.loads(line[6:]) for line in lines]


def joined(frames):
    return "".join(frame["token"]["text"] for frame in frames if not frame["token"]["special"])


def body(inputs, **parameters):
    return {"inputs": inputs, "parameters": {"max_new_tokens": 12} | parameters}


class Client(httpx.Client):
    def __init__(self, url, llm=None):
        limits = httpx.Limits(max_connections=None)
        # Plain HTTP has no use for the certificates, which are slow to load.
        super().__init__(base_url=url, timeout=600, limits=limits, verify=False)
        self.url, self.llm = url, llm

    def ok(self, path, payload):
        response = self.post(path, json=payload)
        assert response.status_code == 200, response.text
        streamed = response.headers["content-type"].startswith("text/event-stream")
        return events(response) if streamed else response.json()

    def generate(self, inputs, **parameters):
        return self.ok("/generate", body(inputs, **parameters))

    def text(self, inputs, **parameters):
        return self.generate(inputs, **parameters)["generated_text"]

    def details(self, inputs, **parameters):
        return self.generate(inputs, details=True, **parameters)["details"]

    def tokens(self, inputs, **parameters):
        return self.details(inputs, **parameters)["tokens"]

    def ids(self, inputs, **parameters):
        return [token["id"] for token in self.tokens(inputs, **parameters)]

    def frames(self, inputs, **parameters):
        return self.ok("/generate_stream", body(inputs, **parameters))

    def refusal(self, inputs, **parameters):
        response = self.post("/generate", json=body(inputs, **parameters))
        assert response.status_code == 422, response.text
        return response.json()["error"]

    def encode(self, text):
        return [token["id"] for token in self.ok("/tokenize", {"inputs": text})]

    def samples(self, *names):
        """The samples of these metrics. Parsing the whole page would outlast most tests."""
        lines = [line for line in self.get("/metrics").text.splitlines() if line.startswith(names)]
        families = text_string_to_metric_families("\n".join(lines))
        return [each for family in families for each in family.samples if each.name in names]

    def metric(self, name, **labels):
        return sum(s.value for s in self.samples(name) if labels.items() <= s.labels.items())

    def wait_idle(self):
        gauges = ("active_requests", "running_jobs", "queue_length", "kv_cells_used")
        names = [f"tokenmill_{gauge}" for gauge in gauges]
        wait_until(lambda: not any(each.value for each in self.samples(*names)))

    def canary(self):
        return self.post("/generate", json=body([5, 6, 7], **_CANARY)).json()

    def assert_unharmed(self):
        assert self.get("/health").status_code == 200
        self.wait_idle()
        assert self.canary() == self.usual_answer


@contextmanager
def serve(model, wait=True, **options):
    """Raises what stopped the start-up, if anything did."""
    defaults = {
        "model_id": str(model),
        "port": 0,
        "device": "auto" if "neuron" in options.values() else "cpu",
        "threads": 1,  # other tests have the other cores, and threads would wait for each other
        "memory_embedder": "none",  # the defaults take seconds to load
    }
    server, failures = Server(Settings(**defaults | options)), []

    def run():
        try:
            server.run_until_stopped()
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        with Client(server.url, server.llm) as client:
            client.server = server
            if wait:
                wait_until(
                    lambda: not thread.is_alive() or server.llm.lifecycle.loaded, seconds=1800
                )
                if failures:
                    raise failures[0]
                client.usual_answer = client.canary()
            yield client
    finally:
        server.should_exit = True
        thread.join()
