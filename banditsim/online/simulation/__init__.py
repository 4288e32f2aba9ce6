"""Runs in a simulated world, one or many."""
