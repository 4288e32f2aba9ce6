"""Reward models: the mean reward of each action at a context, and how uncertain it is."""
