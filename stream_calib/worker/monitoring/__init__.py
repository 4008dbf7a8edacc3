"""Statistics, health checks, metrics and the status page. Nothing here steers the work."""
