"""Policies that can be saved, their file format, and tree search."""
