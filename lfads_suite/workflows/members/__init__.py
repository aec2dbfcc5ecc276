"""`train` with `ensemble_size`: building the members, training them concurrently and combining them."""
