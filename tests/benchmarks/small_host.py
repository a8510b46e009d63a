"""`benchmarks.host` at a small size, for the pretend device. With arguments, its crowd."""

import sys
import time
from unittest.mock import Mock, patch


def small_crowd():
    from benchmarks import crowd

    crowd.RAMP_SECONDS, crowd.PROMPT_LETTERS, crowd.NEW_TOKENS = 0.2, 8, (8, 16)
    crowd.main()


def small_host():
    from benchmarks import host, trials
    from tests.serving import wait_until

    def cost(server, loop, load, measure=host._cost):
        """Over a few steps. In a set time, a busy machine might take none."""

        def some_steps(seconds):
            enough = server.llm.metrics.generated_tokens + 4 * load.streams
            wait_until(lambda: server.llm.metrics.generated_tokens > enough)

        with patch.object(host, "time", Mock(wraps=time, sleep=some_steps)):
            return measure(server, loop, load)

    host._cost, host.TRIALS, host.CONFIG.vocab_size = cost, 1, 400
    host.LOADS = [host.Load(2, host.TGI, overlap=False), host.Load(32), host.Load(64)]
    host.peer_process = lambda python, _, *rest: trials.peer_process(python, __spec__.name, *rest)
    host.main()


if __name__ == "__main__":
    (small_crowd if sys.argv[1:] else small_host)()
