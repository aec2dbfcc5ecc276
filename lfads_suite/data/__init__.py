"""Recordings, and everything that turns files into batches."""
