"""A world fitted to a real log: its effects, the shape of its outcomes, and how well the two match."""
