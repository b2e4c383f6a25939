"""Runs a command in a network namespace, where all that it can reach is one of the test's loopback ports.

Run as a script, this file is the inside: it opens that port in the namespace, hands the listening
socket out to the test, and becomes the command.
"""

import asyncio
import contextlib
import fcntl
import os
import re
import signal
import socket
import struct
import sys
from dataclasses import dataclass, field
from itertools import cycle
from operator import xor
from urllib.parse import urlsplit

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
UNSHARE = ("unshare", "--map-root-user", "--net")


@dataclass
class Ran:
    status: int | None = None
    output: str = ""  # both streams
    sent: bytearray = field(default_factory=bytearray)  # every byte that it sent to the port

    def has_sent(self, body):
        """As it is, or masked in one frame of a WebSocket."""
        size = len(body)
        head = b"\x81\xfe" + size.to_bytes(2) if size < 2**16 else b"\x81\xff" + size.to_bytes(8)
        frames = (self.sent[found.end() :][: 4 + size] for found in re.finditer(re.escape(head), self.sent))
        return body in self.sent or any(body == bytes(map(xor, frame[4:], cycle(frame[:4]))) for frame in frames)


def sealed(command, port, channel):
    """The command in a namespace of its own. The socket that listens on `port` in there comes out through `channel`."""
    return (*UNSHARE, sys.executable, "-I", __file__, str(port), str(channel.fileno()), *command)


async def open_door(listener, port, sent):
    """A server that leads from the namespace's `listener` to a port outside, and adds what goes out to `sent`."""

    async def forward(from_inside, to_inside):
        from_outside, to_outside = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(_copy(from_inside, to_outside, sent), _copy(from_outside, to_inside, bytearray()))

    return await asyncio.start_server(forward, sock=listener)


async def run_sealed(command, url, *, cwd, env, seconds):
    port, ran = urlsplit(url).port, Ran()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        process = await asyncio.create_subprocess_exec(
            *sealed(command, port, theirs),
            cwd=cwd,
            env=env,
            pass_fds=[theirs.fileno()],
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
        theirs.close()
        _, descriptors, _, _ = await asyncio.to_thread(socket.recv_fds, ours, 1, 1)
    assert descriptors, f"no network namespace: {await process.stdout.read()}"

    door = await open_door(socket.socket(fileno=descriptors[0]), port, ran.sent)
    output = asyncio.create_task(process.stdout.read())
    try:
        ran.status = await asyncio.wait_for(process.wait(), seconds)
    except TimeoutError:
        pass
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        door.close()
    ran.output = (await output).decode()
    assert ran.status is not None, f"still going after {seconds} s:\n{ran.output}"
    return ran


async def _copy(reader, writer, seen):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(65536):
            seen += data
            writer.write(data)
            await writer.drain()


def _enter(port, channel, *command):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    with socket.create_server(("127.0.0.1", int(port))) as listener, socket.socket(fileno=int(channel)) as outside:
        socket.send_fds(outside, [b"."], [listener.fileno()])
    os.execvp(command[0], command)


if __name__ == "__main__":
    _enter(*sys.argv[1:])
