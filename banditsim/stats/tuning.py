"""Constants of the statistics layer that change a reported figure, each with the case that fails without it."""

# Heavy weights have a skewed mean: at 2 standard errors, sound logs with poor overlap are called unsupported.
OVERLAP_ERRORS = 4.0
# Propensities rounded to two places (0.33) move the mean weight by 1%, which a million rows would call a fault.
OVERLAP_TOLERANCE = 0.025
# Errors in estimated propensities make repeated contexts seem to share their action: sound logs with few distinct
# contexts fail the check of independence without it.
ESTIMATED_PROPENSITY_SLACK = 0.15
