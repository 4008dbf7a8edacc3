"""What drives a stage: its loop, its consumer group, and what the stages share."""
