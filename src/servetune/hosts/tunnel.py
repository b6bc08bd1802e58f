"""Forwards a port of our loopback to one on an SSH host's.

It is a process and a connection of its own, so that decrypting tokens never holds up the load client's event loop.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator

import paramiko

from servetune.errors import HostError, ServetuneError
from servetune.hosts.connection import LOST, TIMEOUT_S, Connection

_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def tunnel(destination: str, config_file: str, port: int) -> Iterator[str]:
    argv = [sys.executable, "-P", "-m", __name__, destination, config_file, str(port)]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            assert process.stdout
            said = process.stdout.readline().decode().strip()
            if not said.isdecimal():
                raise HostError(said or f"{destination}: the tunnel did not start")
            yield f"http://{_LOOPBACK}:{said}"
            if process.poll() is not None:
                raise HostError(f"{destination} was lost: the tunnel's connection broke")
        finally:
            process.kill()


def forward(transport: paramiko.Transport, listener: socket.socket, port: int) -> None:
    def carry(client: socket.socket) -> None:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with client, contextlib.suppress(*LOST), _open(transport, port) as channel:
            threading.Thread(target=upload, args=(client, channel), daemon=True).start()
            while data := channel.recv(1 << 16):
                client.sendall(data)
            if not transport.is_active():
                os._exit(1)  # Before the client sees a cut stream, and blames the server.
            client.shutdown(socket.SHUT_RDWR)

    def upload(client: socket.socket, channel: paramiko.Channel) -> None:
        with contextlib.suppress(*LOST), channel:
            while data := client.recv(1 << 16):
                channel.sendall(data)

    while True:
        threading.Thread(target=carry, args=(listener.accept()[0],), daemon=True).start()


def _open(transport: paramiko.Transport, port: int) -> paramiko.Channel:
    return transport.open_channel("direct-tcpip", (_LOOPBACK, port), (_LOOPBACK, 0), timeout=TIMEOUT_S)


def _prepare(destination: str, transport: paramiko.Transport, port: int) -> None:
    # Until it has given out a terminal, OpenSSH's server holds small packets back, which adds up to 40 ms to a token.
    with contextlib.suppress(paramiko.SSHException), transport.open_session(timeout=TIMEOUT_S) as session:
        session.get_pty()
        session.exec_command("true")
        session.status_event.wait(TIMEOUT_S)
    try:
        _open(transport, port).close()
    except paramiko.ChannelException as error:
        if error.code == paramiko.OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED:
            raise HostError(f"{destination}: its sshd forwards no ports; it needs AllowTcpForwarding local") from error


def main(destination: str, config_file: str, port: str) -> None:
    def end_with_servetune() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_servetune, daemon=True).start()
    try:
        transport = Connection(destination, config_file).transport
        _prepare(destination, transport, int(port))
    except (ServetuneError, *LOST) as error:
        print(error, flush=True)
        return
    listener = socket.create_server((_LOOPBACK, 0), backlog=4096)
    threading.Thread(target=forward, args=(transport, listener, int(port)), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    transport.join()
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
