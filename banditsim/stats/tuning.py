"""Constants of the statistics layer that change a reported figure, each with the case that fails without it."""

# Heavy weights have a skewed mean: at 2 standard errors, sound logs with poor overlap are called unsupported.
OVERLAP_ERRORS = 4.0
# Propensities rounded to two places (0.33) move the mean weight by 1%, which a million rows would call a fault.
OVERLAP_TOLERANCE = 0.025
# Errors in estimated propensities make repeated contexts seem to share their action: sound logs with few distinct
# contexts fail the check of independence without it.
ESTIMATED_PROPENSITY_SLACK = 0.15
# With fewer rows a model is the mean, and with fewer set aside it has no trees: tiny logs fit noise without it.
FEWEST_MODEL_ROWS = 8
# Small trees with quick steps. Stumps miss the reward family `interaction`; the data sets the number of rounds.
BOOSTING = {"learning_rate": 0.25, "num_leaves": 8, "min_data_in_leaf": 15, "lambda_l2": 1.0, "max_bin": 127}
# Estimated propensities move this far towards the plain shares, which bounds a weight at 50 times
# its usual size. Without it one row can carry a whole estimate in the cells with estimated propensities.
SHRINKAGE = 0.02
# The lowest reward is taken for the lowest there can be once it occurs this often. Without it the families `sales` and
# `ratings` get bounds past the end of their range, or none.
FLOOR_REPEATS = 3
