import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses what serverless Kafka services refuse, for topics whose names begin with "managed". */
public class NoSegmentSettings implements CreateTopicPolicy {
    public void validate(RequestMetadata topic) {
        for (String key : topic.configs().keySet()) {
            if (topic.topic().startsWith("managed") && key.startsWith("segment.")) {
                throw new PolicyViolationException("This service does not allow " + key);
            }
        }
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
