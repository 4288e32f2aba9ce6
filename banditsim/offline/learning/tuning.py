"""Constants of the learner that change a tree or a reported figure, each with the case that fails without it.

The cases are those of tools/calibrate_trees.py.
"""

# Held-out standard errors by which a rule must lead a simpler one. At 1, two equal actions split in 14% of logs.
LEAD_ERRORS = 1.5
# A rule within so many of the returned one could have won instead. At 0, `noise` covers in under 90%.
CONTENDER_ERRORS = 3.0
# A worst case that fewer outcomes decide is one that a tree can dodge by luck, so the robust rule must then lead the
# plain one by more. Without the two, `extreme-costs` loses to its `delta=0` tree.
EXTREME_ROWS = 5.0
EXTREME_ERRORS = 4.0
# A single action with fewer effective rows is no safe fallback from a tree with so many times more (`favourite`).
THIN_ROWS = 100.0
THIN_RATIO = 20.0
# With fewer plays due in the whole log, a model's praise of an action is extrapolation that no row checks (`untried`).
FEWEST_PLAYS = 10.0
# An action is rare where its weight is this many times that under even propensities. With no penalty for rare actions,
# `favourite` gives them leaves, and its true value falls from -0.16 to -0.40.
RARE_WEIGHT = 2.0
# How many times worse than a row's best action a reward model may call another, after the exponential. Without the cap,
# the search exploits the model's errors on the very bad actions of `regions`.
MODEL_RATIO_CAP = 4.0
# The share of an adaptive log that a tree must learn from to stand in for the returned one. Less misleads about
# `regions-adaptive`; more leaves the rows that explored unjudged, and loses splits.
FORWARD_SHARE = 0.2
