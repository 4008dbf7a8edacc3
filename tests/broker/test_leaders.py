from stream_calib.broker.cluster import Cluster
from stream_calib.broker.topics import TopicSpec, ensure_topics
from stream_calib.settings import KafkaSettings
from tests.support.kafka_cluster import KafkaCluster


def test_questions_follow_a_leader_that_has_moved():
    with KafkaCluster() as brokers:
        # Without the periodic refresh, so that only the answer to a failure can pass this.
        client = {"topic.metadata.refresh.interval.ms": 300_000}
        kafka = KafkaSettings(bootstrap_servers=brokers.servers, client=client)
        asker, purger, witness = Cluster(kafka), Cluster(kafka), Cluster(kafka)
        ensure_topics(asker, [TopicSpec("moved", 3)])
        empty = dict.fromkeys(asker.partitions("moved"), 0)
        assert asker.ends(empty) == purger.ends(empty) == empty

        brokers.move_leaders("moved")
        ensure_topics(witness, [TopicSpec("moved", 3)])  # Waits until the new leaders answer.

        assert asker.ends(empty) == empty
        purger.purge(empty)
