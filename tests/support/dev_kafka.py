"""scripts/dev-kafka. Needs only the standard library."""

import argparse
import signal
import socket
import sys

from tests.support.jvm import SetupError
from tests.support.kafka import RESTARTABLE_VERSION, VERSION, Broker
from tests.support.kafka_cluster import KafkaCluster

# Kafka's own default, so that trying things by hand takes no setup.
_PROPERTIES = {"auto.create.topics.enable": True}


def main():
    parser = argparse.ArgumentParser(
        prog="scripts/dev-kafka",
        description=f"Run Apache Kafka {VERSION} on loopback until Ctrl-C, then delete its data.",
    )
    parser.add_argument("--port", type=int, default=9092, help="default: %(default)s")
    parser.add_argument(
        "--brokers",
        type=int,
        choices=(1, 3),
        default=1,
        help=f"3 runs a cluster of Kafka {RESTARTABLE_VERSION} on this port and the next two, "
        "with 3 replicas and min.insync.replicas=2",
    )
    given = parser.parse_args()
    for port in range(given.port, given.port + given.brokers):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except (OSError, OverflowError) as error:
            parser.error(f"cannot listen on port {port}: {error}. Choose another with --port.")
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    print("Starting Kafka. The first start also fetches its jars.", file=sys.stderr)
    try:
        if given.brokers == 1:
            with Broker(given.port, properties=_PROPERTIES) as broker:
                _serve(broker.servers, [broker])
        else:
            with KafkaCluster(given.brokers, given.port, properties=_PROPERTIES) as cluster:
                _serve(cluster.servers, list(cluster.brokers.values()))
    except SetupError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass


def _serve(servers, brokers):
    """Goes on while any broker does, so that one of three can be killed by hand."""
    for broker in brokers:
        print(f"{broker.servers} is process {broker.process.pid}, and logs to {broker.log}.")
    print(f"Kafka is ready on {servers}.", flush=True)
    for broker in brokers:
        broker.process.wait()
    sys.exit(f"Kafka has ended:\n{brokers[0].log.read_text()[-4000:]}")


if __name__ == "__main__":
    main()
