"""The model in a process of its own, since only a process that ends gives all of its memory back.

Each side writes lines of JSON. The child's first says why the model could not be loaded, if so. After that it
answers each list of texts with their vectors, and it ends when its input does.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from loopstop.embeddings.encoders import encoder_in, model_folder

if TYPE_CHECKING:
    from loopstop.guard.signals.base import Vectors


class ModelError(Exception):
    """Its message never quotes a text."""


class ModelProcess:
    """Its methods block. Only `kill` may be called while another is running."""

    def __init__(self, model: str, backend: str, *, download: bool) -> None:
        # With -P, no module is taken from the current folder. In a session of its own, it gets no Ctrl-C.
        command = [sys.executable, "-P", "-m", __name__, json.dumps([model, backend, download])]
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
        )

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def wait_until_loaded(self) -> None:
        self._receive()

    def encode(self, texts: Sequence[str]) -> "Vectors":
        import numpy as np

        assert self._child.stdin
        self._child.stdin.write(json.dumps(texts).encode() + b"\n")
        self._child.stdin.flush()
        return np.array(self._receive(), dtype=np.float32)

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        with suppress(OSError), self._child:
            self.kill()
        self._child.wait()

    def _receive(self) -> object:
        assert self._child.stdout
        problem, vectors = json.loads(self._child.stdout.readline() or '["its process has ended", null]')
        if problem:
            raise ModelError(problem)
        return vectors


def _serve(model: str, backend: str, download: bool) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library may print

    def reply(problem: str = "", vectors: object = None) -> None:
        print(json.dumps([problem, vectors]), file=replies, flush=True)

    try:
        encoder = encoder_in(model_folder(model, backend, download=download), backend)
    except Exception as error:  # each library has its own errors for a file that is absent or damaged
        reply(str(error).strip().partition("\n")[0] or type(error).__name__)
        return
    reply()
    for line in sys.stdin:
        try:
            reply(vectors=encoder(json.loads(line)).tolist())
        except Exception as error:  # not its message, which may quote the text
            reply(f"embedding raised {type(error).__name__}")


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
