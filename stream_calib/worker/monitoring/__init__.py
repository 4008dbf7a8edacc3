"""Statistics, health checks, metrics and the log. Nothing here steers the work."""
