"""Constants of `evaluate` that change a reported figure, each with the calibration cell that fails without it."""

# An absence is no chance once this many rows were due and none came: of an action in a region, or of the log's worst
# outcomes under a policy. At 3, sound logs with estimated propensities get bounds for missing support.
ROWS_DUE = 12.0
# From this share of the population without support on, a single number would mislead, and only bounds are given.
MOST_UNSUPPORTED = 0.1
# Estimated weights are balanced within strata of the predicted reward, of this many effective rows each. Without
# strata the cells with estimated propensities and a confounded reward fall short.
ROWS_PER_STRATUM = 40
# A bound under shift is withheld if the worst outcome of a log this many times larger would move it by a standard
# error. The reward families `costs` and `spikes` fall short without it.
TAIL_HORIZON = 1e6
# A model is taken to miss a spread of the mean reward of this many times the noise over the fourth root of the rows.
# The covariate ball falls short without it wherever the mean reward is hard to learn.
MISSED_SPREAD = 1.5
