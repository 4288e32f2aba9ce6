"""The live experiment, with its window, journal and checkpoints."""
