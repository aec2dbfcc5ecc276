"""Simulated recordings with known truth. `data=<name>` calls `simulate_<name>` in the module `<name>`."""
