"""Triton on the pretend card: a launch is interpreted, or else compiled as a GPU would have it."""

import re
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from functools import cache

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tests.cuda.pretend import shortcuts
from tests.cuda.pretend.card import current
from tests.cuda.pretend.tensors import on_host, unwrapped
from tokenmill.backends import paged
from tokenmill.kernels.cuda import steps

_run, _interpreted = JITFunction.run, cache(interpreter.InterpretedFunction)
_interpreting = threading.Lock()  # the interpreter patches Triton's modules while it runs
_thread = threading.local()


class _Driver:
    """All that the compiler asks of a driver. Each capability is a device, with its own cache."""

    def get_current_device(self):
        return current().capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        major, minor = current().capability
        return GPUTarget("cuda", 10 * major + minor, 32)


def _trimmed(kernel, args, grid):
    """The grid, with one of attention's unused tiles to stand for the dozens that end its list."""
    if kernel.__name__ == "recurrence_kernel":  # its programs share out the rows, however few
        return min(grid[0], 2), *grid[1:]
    if kernel.__name__ != "attention_kernel":
        return grid
    used = np.flatnonzero(args[kernel.arg_names.index("tiles")].numpy().any(1))
    return min(grid[0], int(used.max(initial=-1)) + 2), *grid[1:]


def _launch(kernel, *args, grid, warmup, **options):
    card = current()
    if any(map(on_host, (*args, *options.values()))):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    if not (min(grid) > 0 and max(grid[1:], default=0) < 1 << 16):
        raise RuntimeError(f"CUDA error: invalid configuration argument {grid}")
    args = [unwrapped(each) for each in args]
    if not card.computes:
        compiled = _run(kernel, *args, grid=grid, warmup=True, **options)
        if compiled.hash not in card.compiled:
            card.transfer("compilations")  # loading a module is as illegal in a capture
            card.compiled[compiled.hash] = compiled

    def interpret():
        if (
            getattr(_thread, "skips", False) and kernel.__name__ != "draw_kernel"
        ):  # it gives indices
            return
        with _interpreting, np.errstate(all="ignore"):
            # Triton's own helpers, such as `tl.max`, see its language under another name.
            patches = interpreter._patch_lang(triton.language.max.fn)
            try:
                programs = _trimmed(kernel, args, grid)
                _interpreted(kernel.fn).run(*args, grid=programs, warmup=False, **options)
            finally:
                patches.restore()

    card.launch(kernel.__name__, interpret)


def spilled_bytes(compiled):
    """What each thread of a compiled kernel keeps in memory for lack of registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))


@contextmanager
def _without_values(skipped=True):
    """Launches whose results nobody reads are dear to interpret."""
    before, _thread.skips = getattr(_thread, "skips", False), skipped
    try:
        yield
    finally:
        _thread.skips = before


def _warming_up_once(prepare):
    """A pass runs on padding before each size's capture. Its smallest size stands for all."""

    def prepared(self, forward, *arguments, **named):
        def warm_up(x, batch):
            with _without_values(len(x) > steps.SIZES[0]):
                return forward(x, batch)

        prepare(self, warm_up, *arguments, **named)
        self._forward = forward

    return prepared


def _taking_time(run):
    def timed(*arguments):
        result = run(*arguments)
        current().stream.run_step()  # only once all of it is launched, which flatters nothing
        return result

    return timed


def install():
    steps.Steps.__call__ = _taking_time(steps.Steps.__call__)
    paged.room_for_pool = _without_values()(paged.room_for_pool)
    steps.Steps.__init__ = _warming_up_once(steps.Steps.__init__)
    shortcuts.install()
    triton.runtime.driver.set_active(_Driver())
    JITFunction.run = _launch
    JITFunction.__call__ = lambda helper, *args, **named: _interpreted(helper.fn).rewrite()(
        *args, **named
    )
