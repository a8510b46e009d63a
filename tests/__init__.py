"""What must be set before torch is imported, for the tests and every process that they start."""

import gc
import os
import sys

# Servers share the cores here. OpenMP's idle threads would spin on those that others need, which
# makes a small model's step twenty times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Many images turn the cache of bytecode off, and then every process compiles what it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# As a loaded server does. At Python's 700, collections are an eighth of the time that imports take.
gc.set_threshold(20_000)
