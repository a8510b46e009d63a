"""Runs a module on the pretend device, as `python -m` would. With --shapes, nothing is computed."""

import runpy
import sys

from tests.cuda.pretend.card import inserted

computes = sys.argv[1] != "--shapes"
del sys.argv[: 1 if computes else 2]
with inserted(computes=computes):
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
