"""Python processes without the seconds that their imports take.

The benchmarks start dozens. Here each is forked from one process that has made those imports, and
is then adopted by the test's process, so that its pipes, signals and exit status are a child's.
"""

import ctypes
import gc
import json
import os
import runpy
import socket
import subprocess
import sys
import traceback
from contextlib import contextmanager

_SET_CHILD_SUBREAPER = 36


@contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


@contextmanager
def forking_popen(module, **options):
    """A `Popen` that forks `python -m` and `-c` from `module`, which calls `fork_on_request`."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    class Popen(subprocess.Popen):
        def _execute_child(self, command, *others):
            if command[0] != sys.executable or command[1] not in ("-m", "-c"):
                return super()._execute_child(command, *others)
            variables, pipes = others[5] or os.environ, others[9:15]
            streams = [n if fd < 0 else fd for n, fd in enumerate((pipes[0], pipes[3], pipes[5]))]
            request = json.dumps([[*map(str, command[1:])], dict(variables)])
            with _adopting_orphans():
                socket.send_fds(ours, [request.encode()], streams)
                self.pid, self._child_created = int(ours.recv(32)), True
            return self._close_pipe_fds(*pipes)

    with subprocess.Popen([sys.executable, "-m", module], stdin=theirs, **options), ours:
        theirs.close()
        yield Popen


def fork_on_request():
    gc.freeze()
    requests = socket.socket(fileno=os.dup(0))
    while True:
        request, streams, _, _ = socket.recv_fds(requests, 1 << 20, 3)
        if not request:
            os._exit(0)
        reading, writing = os.pipe()
        if not (parent := os.fork()):
            if child := os.fork():
                os.write(writing, b"%d" % child)
                os._exit(0)
            requests.close()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            _run(*json.loads(request))
        os.waitpid(parent, 0)
        requests.send(os.read(reading, 32))
        for each in (reading, writing, *streams):
            os.close(each)


def _run(command, variables):
    os.environ.clear()
    os.environ.update(variables)
    flag, *sys.argv = command
    sys.stdin, status = os.fdopen(0), 0
    try:
        if flag == "-m":
            sys.modules.pop(sys.argv[0], None)
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            exec(sys.argv[0], {})
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)
