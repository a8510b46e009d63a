"""On the card, steps overlap by default, and give the tokens of steps that do not."""

from collections import Counter
from operator import attrgetter

import pytest

from tests.cuda.test_answers import ON_A_GPU, on_card
from tests.engine.test_overlap import compare_crowd
from tokenmill.backends.decoder import DecoderBackend
from tokenmill.backends.memory import MemoryBackend
from tokenmill.service.model import load_model
from tokenmill.settings import Settings

pytestmark = pytest.mark.gpu
SMALL = {"max_batch_size": 4, "max_batch_prefill_tokens": 16, "max_input_tokens": 64}


@pytest.mark.parametrize("variant", ["llama", "qwen3_5", "gemma3", "t5"][: 4 if ON_A_GPU else 1])
def test_a_crowd_with_cancellations_a_full_pool_and_failures(checkpoint, variant):
    def backend_of(**settings):
        common = {"model_id": str(checkpoint(variant)), "dtype": "float32", "speculate": 0}
        return load_model(Settings(**common | SMALL | settings)).backend

    size = {"jobs": 16, "longest": 40} if ON_A_GPU else {"jobs": 8, "longest": 8}
    # The interpreter is slow, so there the CPU gives what to expect.
    plain = backend_of(device="cuda" if ON_A_GPU else "cpu", quantize="none", overlap_steps=False)
    backend, seen = backend_of(device="cuda", max_batch_total_tokens=200), Counter()
    assert (plain.overlaps, backend.overlaps) == (False, True)
    for seed in range(4 if ON_A_GPU else 1):
        compare_crowd(plain, backend, seed, seen, attrgetter("id"), **size, odds=0.1)
    assert seen["overlapped"] > size["longest"] // 2


def test_a_stream_that_ends_in_the_step_before_leaves_no_token_or_timing(checkpoint):
    with on_card(checkpoint("mistral"), speculate=0) as client:
        before = client.metric("tokenmill_generated_tokens_total")
        ending = {"logit_bias": {"2": 99}, "min_new_tokens": 2, "details": True}
        *_, last = frames = client.frames([5, 6], **ending)
        client.wait_idle()
        assert (len(frames), last["details"]["finish_reason"]) == (3, "eos_token")
        assert last["details"]["timings"]["token_ms"] == [each["latency_ms"] for each in frames]
        assert client.metric("tokenmill_generated_tokens_total") - before == 3


class CountsRuns:
    runs = 0

    def run(self, leases):
        self.runs += 1
        return super().run(leases)


class OwnDecoder(CountsRuns, DecoderBackend):
    pass


class OwnMemory(CountsRuns, MemoryBackend):
    pass


@pytest.mark.parametrize("name", ["OwnDecoder", "OwnMemory"])
def test_a_subclass_with_its_own_run_sees_every_step(checkpoint, tmp_path, name):
    settings = {"backend": f"{__name__}:{name}", "speculate": 0, "enforce_eager": True}
    with on_card(checkpoint("mistral"), data_dir=tmp_path, **settings) as client:
        before = (backend := client.llm.model.backend).runs
        client.generate([5], max_new_tokens=3, ignore_eos=True)
        assert backend.runs - before == 3
