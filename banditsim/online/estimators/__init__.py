"""Incremental ridge, exploration models, DREAM and confidence sequences."""
