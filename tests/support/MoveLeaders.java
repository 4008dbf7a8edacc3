import java.util.*;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.common.*;

/** MoveLeaders SERVERS TOPIC...: librdkafka has no call that reorders a partition's replicas. */
public class MoveLeaders {
    public static void main(String[] arguments) throws Exception {
        var topics = List.of(arguments).subList(1, arguments.length);
        try (var admin = Admin.create(Map.<String, Object>of("bootstrap.servers", arguments[0]))) {
            var moves = new HashMap<TopicPartition, Optional<NewPartitionReassignment>>();
            for (var topic : admin.describeTopics(topics).allTopicNames().get().values()) {
                for (var partition : topic.partitions()) {
                    var replicas = new ArrayList<Integer>();
                    partition.replicas().forEach(node -> replicas.add(node.id()));
                    // The first replica is the preferred leader: make it the one after the leader.
                    Collections.rotate(replicas, -1 - replicas.indexOf(partition.leader().id()));
                    moves.put(
                        new TopicPartition(topic.name(), partition.partition()),
                        Optional.of(new NewPartitionReassignment(replicas)));
                }
            }
            admin.alterPartitionReassignments(moves).all().get();
            admin.electLeaders(ElectionType.PREFERRED, moves.keySet()).all().get();
        }
    }
}
