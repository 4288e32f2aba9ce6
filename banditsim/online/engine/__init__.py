"""The step, its state, and what Python keeps around it."""
