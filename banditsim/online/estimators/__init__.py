"""The online figures: NumPy functions from blocks of settled decisions to scores, their sums, and intervals."""
