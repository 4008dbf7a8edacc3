"""A relay on loopback through which all clients together can send only so many bytes a second."""

import socket
import threading
import time
from contextlib import contextmanager, suppress
from math import inf
from socketserver import BaseRequestHandler, ThreadingTCPServer


@contextmanager
def slow_link(port, upstream_port, bytes_per_second=inf, connect_seconds=0):
    wire = threading.Lock()

    def carry(source, sink, is_slow):
        with suppress(OSError):
            while chunk := source.recv(8192):
                if is_slow and len(chunk) > 1000:  # Small requests slip between large ones.
                    with wire:
                        time.sleep(len(chunk) / bytes_per_second)
                sink.sendall(chunk)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    class Relay(BaseRequestHandler):
        def handle(self):
            time.sleep(connect_seconds)
            with socket.create_connection(("127.0.0.1", upstream_port)) as upstream:
                for end in (upstream, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                answers = upstream, self.request, False
                threading.Thread(target=carry, args=answers, daemon=True).start()
                carry(self.request, upstream, True)

    with serving(port, Relay):
        yield f"127.0.0.1:{port}"


@contextmanager
def serving(port, handler):
    class Server(ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

    with Server(("127.0.0.1", port), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
