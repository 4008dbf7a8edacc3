"""What an installation's own topics hold, and how it is committed."""
