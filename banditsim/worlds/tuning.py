"""The constant that shapes a world fitted to a log."""

# The share of logs without any effect in which one is fitted. At the usual shrinkage, a third of them get one:
# test_noise_in_a_log_does_not_become_an_effect, and test_noise_in_a_log_does_not_become_personalisation.
FALSE_EFFECT_RATE = 0.05
