"""Running fits concurrently, for the members of an ensemble and the trials of a sweep."""
