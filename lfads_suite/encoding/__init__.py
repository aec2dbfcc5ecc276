"""Models from task features to neurons."""
