"""A program that compiles the grammar on its standard input, and exits if that costs too much.

llguidance's compiler cannot be interrupted, and some grammars overflow its stack. So each new one
is tried here first, in a process that may die. It prints the memory that the grammar took.
Usage: python trial.py SECONDS BYTES
"""

import os
import re
import sys
import threading
import time

import psutil
from llguidance import LLMatcher, LLTokenizer

TOO_SLOW, TOO_LARGE = 71, 72  # exit codes
STACK_BYTES = 1 << 20  # far less than the threads that will compile and use it again have


def main() -> None:
    seconds, most_bytes = float(sys.argv[1]), int(sys.argv[2])
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    source, process = sys.stdin.buffer.read().decode(), psutil.Process()
    source = re.sub(r"<\[\d+\]>", "<[0]>", source)  # a token's id, which this vocabulary lacks
    began, before, peak = time.process_time(), process.memory_info().rss, 0
    threading.stack_size(STACK_BYTES)
    compiler = threading.Thread(
        target=lambda: LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()
    )
    compiler.start()
    while compiler.is_alive():  # it runs without the GIL
        compiler.join(0.005)
        if (peak := max(peak, process.memory_info().rss - before)) > most_bytes:
            os._exit(TOO_LARGE)
        if time.process_time() - began > seconds:
            os._exit(TOO_SLOW)
    print(peak)


if __name__ == "__main__":
    main()
