"""Holds only `results`, a released import path."""
