from confluent_kafka import Producer

from stream_calib.broker.topics import TopicSpec, ensure_topics
from stream_calib.settings import KafkaSettings
from tests.support.kafka_cluster import KafkaCluster
from tests.support.site import wait_until


def test_each_fault_changes_the_leaders_and_the_cluster_still_takes_writes():
    with KafkaCluster() as cluster:
        ensure_topics(KafkaSettings(bootstrap_servers=cluster.servers), [TopicSpec("t", 3)])
        errors = []

        def write_without(node):
            wait_until(lambda: node not in cluster.leaders("t").values())
            config = {"bootstrap.servers": cluster.brokers[node % 3 + 1].servers, "log_level": 0}
            producer = Producer(config, on_delivery=lambda error, _: errors.append(error))
            for partition in range(3):
                producer.produce("t", b"", partition=partition)
            assert producer.flush(90) == 0

        before = cluster.leaders("t")
        cluster.move_leaders("t")
        after = cluster.leaders("t")
        assert all(after[key] in cluster.brokers.keys() - {before[key]} for key in before)

        node = after["t", 0]
        cluster.brokers[node].kill()
        write_without(node)
        cluster.brokers[node].start()
        cluster.wait_until_in_sync()

        node = cluster.leaders("t")["t", 0]
        with cluster.brokers[node].frozen():
            write_without(node)
        cluster.wait_until_in_sync()
        assert errors == [None] * 6
