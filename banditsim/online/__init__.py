"""The live experiment, the simulator, monitors, and agents replayed on logs."""
