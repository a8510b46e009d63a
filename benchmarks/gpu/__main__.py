"""Usage: python -m benchmarks.gpu correctness|speed [WORD ...] [--rehearse LAUNCHER]

Each row of the table is printed as soon as it is measured.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
import triton

from benchmarks.gpu.bench import FAILED, Bench
from benchmarks.gpu.correctness import correctness
from benchmarks.gpu.speed import speed

STAGES = {"correctness": correctness, "speed": speed}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stage", choices=STAGES)
parser.add_argument("words", nargs="*", help="run only the cases with one of these in their name")
parser.add_argument("--rehearse", help="use tiny shapes, and start servers through this module")
arguments = parser.parse_args()
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU")
versions = (f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers))
print(f"On {torch.cuda.get_device_name()}, with {', '.join(versions)}.\n")
if arguments.rehearse:
    print("This is a rehearsal on tiny shapes, so its figures mean nothing.\n")
print("| Figure | Measured | Goal |\n|---|---|---|")
began, figures = time.monotonic(), []
with tempfile.TemporaryDirectory() as scratch:
    for row in STAGES[arguments.stage](Bench(Path(scratch), arguments.rehearse, arguments.words)):
        print("|", " | ".join(row), "|", flush=True)
        figures.append(row[1])
print(f"\nThis took {time.monotonic() - began:.0f} s.")
sys.exit(not figures or any(FAILED in figure for figure in figures))
