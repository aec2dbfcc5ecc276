"""Closed-form estimators that several parts of the package share."""
