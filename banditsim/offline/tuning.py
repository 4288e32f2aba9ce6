"""Constants of `evaluate` that change a reported figure, each with the calibration cell that fails without it."""

# With estimated propensities, a region counts as never tried once this many plays were due there and none came.
# At 3, sound logs with estimated propensities get needless bounds for missing support.
PLAYS_DUE = 12.0
# From this share of the population without support on, a single number would mislead, and only bounds are given.
MOST_UNSUPPORTED = 0.1
# Estimated weights are balanced within strata of the predicted reward, of this many effective rows each. Without
# strata the cells with estimated propensities and a confounded reward fall short.
ROWS_PER_STRATUM = 40
# A bound under shift is withheld when its variance has fewer degrees of freedom: the worst case then hangs on a few
# extreme outcomes. The reward families `spikes` and `costs` fall short without it.
FEWEST_TAIL_DF = 10.0
# A model is taken to miss a spread of the mean reward of this many times the noise over the fourth root of the rows.
# The covariate ball falls short without it wherever the mean reward is hard to learn.
MISSED_SPREAD = 1.5
