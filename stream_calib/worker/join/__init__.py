"""The second stage, which holds scores and keeps the segments up to date."""
