"""Serves metrics, health checks and the status page."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from prometheus_client import ProcessCollector, generate_latest

from stream_calib.errors import UsageError
from stream_calib.settings import Settings
from stream_calib.worker.monitoring import health
from stream_calib.worker.monitoring.metrics import StatsCollector
from stream_calib.worker.monitoring.stats import WorkerStats
from stream_calib.worker.monitoring.status_page import status_page

_log = logging.getLogger(__name__)
_CHECKS = {"/healthz": health.unhealthy, "/readyz": health.unready, "/livez": health.hung}


def respond(path: str, settings: Settings, stats: WorkerStats) -> tuple[int, str, bytes]:
    if path == "/":
        return 200, "text/html", status_page(settings, stats).encode()
    if path == "/metrics":
        return 200, "text/plain; version=0.0.4", generate_latest(stats.collectors)
    if path in _CHECKS:
        faults = list(_CHECKS[path](stats, settings))
        return 503 if faults else 200, "text/plain", ("\n".join(faults or ["ok"]) + "\n").encode()
    return 404, "text/plain", b"Try /, /metrics, /healthz, /readyz or /livez.\n"


@contextmanager
def serving(settings: Settings, stats: WorkerStats) -> Iterator[int]:
    """Listen on `http.listen` until the block ends, and give the port."""
    host, _, port = (settings.http.listen or "").rpartition(":")

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, kind, body = respond(self.path.partition("?")[0], settings, stats)
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header(
                "Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'"
            )
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, format: str, *args: object) -> None:
            _log.debug(format, *args)

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, request: object, client_address: object) -> None:
            _log.debug("A request failed.", exc_info=True)

    try:
        server = Server((host.strip("[]"), int(port)), Handler)
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"http.listen: cannot listen on {settings.http.listen}: {error}. "
            "Give each worker on one host an address of its own."
        ) from None
    stats.collectors.register(StatsCollector(stats, settings))
    ProcessCollector(registry=stats.collectors)
    Thread(target=server.serve_forever, args=(0.2,), name="http", daemon=True).start()
    _log.info("The status page is at http://%s:%d/", host or "localhost", server.server_port)
    with server:
        try:
            yield server.server_port
        finally:
            server.shutdown()
