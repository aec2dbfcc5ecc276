"""Protocols that score models."""
