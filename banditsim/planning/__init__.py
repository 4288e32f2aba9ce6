"""Planning an experiment: designs simulated side by side, before any traffic is spent."""
