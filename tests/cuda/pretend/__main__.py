"""Runs a module on the pretend device, as `python -m` would."""

import argparse
import runpy
import sys

from tests.cuda.pretend.card import inserted

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shapes", action="store_true", help="compute nothing")
parser.add_argument("--step-ms", type=float, default=0, help="how long a forward pass takes")
parser.add_argument("--tokens", type=int, default=2, help="with --shapes, ids are drawn below this")
parser.add_argument("command", nargs=argparse.REMAINDER, help="the module and its arguments")
options = parser.parse_args()
sys.argv = options.command
with inserted(computes=not options.shapes, step_ms=options.step_ms, tokens=options.tokens):
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
