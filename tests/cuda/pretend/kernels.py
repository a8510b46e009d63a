"""Triton on the pretend card: a launch is interpreted, or else compiled as a GPU would have it."""

import re
import subprocess
import tempfile
import threading
from dataclasses import replace
from functools import cache

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tests.cuda.pretend.card import current
from tests.cuda.pretend.tensors import on_host, unwrapped
from tokenmill.backends import paged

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
        if getattr(_thread, "sizes_the_pool", False):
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


def _remember_types():
    """The interpreter spends a quarter of its time on working out the same few types."""
    to_numpy, describe = interpreter._get_np_dtype, triton.language.block_type.__init__
    dtypes, blocks = {}, {}

    def numpy_type(kind):
        if kind.name not in dtypes:
            dtypes[kind.name] = to_numpy(kind)
        return dtypes[kind.name]

    def block(self, element_ty, shape):
        if (key := (element_ty.name, *shape)) not in blocks:
            describe(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    interpreter._get_np_dtype, triton.language.block_type.__init__ = numpy_type, block


def _without_values(room_for_pool):
    """The step that sizes the pool has no use for its results, which are dear to interpret."""

    def sized(*arguments):
        _thread.sizes_the_pool = True
        try:
            return room_for_pool(*arguments)
        finally:
            _thread.sizes_the_pool = False

    return sized


def install():
    paged.room_for_pool = _without_values(paged.room_for_pool)
    _remember_types()
    builder = interpreter.interpreter_builder  # half its time goes on checks that it then ignores
    builder.options = replace(builder.options, sanitize_overflow=False)
    triton.runtime.driver.set_active(_Driver())
    JITFunction.run = _launch
    JITFunction.__call__ = lambda helper, *args, **named: _interpreted(helper.fn).rewrite()(
        *args, **named
    )
