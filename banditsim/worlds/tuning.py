"""The constants that shape a world fitted to a log. Each names the test that fails without it."""

# The share of logs without any effect in which one is fitted. At the usual shrinkage, a third of them get one:
# test_noise_in_a_log_does_not_become_an_effect.
FALSE_EFFECT_RATE = 0.05

# Standard errors that a context model's held-out slope must pass. Folds share their training rows, so that slope
# varies more than its standard error says: test_noise_in_a_log_does_not_become_personalisation.
CONTEXT_EFFECT_Z = 3.0
