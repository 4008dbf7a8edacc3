"""The first stage, which calibrates scores and sends them on by customer."""
