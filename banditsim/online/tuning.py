"""Constants of the online half that change a reported figure, each with the case that fails without it."""

# The normal-mixture sequence is tightest at this many scores. Futility on `cosine` stops a fifth later at 3,000.
TIGHTEST_AT = 300
# No sequence rests on a sample variance of fewer scores. Below it, skewed rewards pass the tail test by chance.
LEAST_SCORES = 50
# The tail test: the mean's skewness towards a side must be below this. Log-normal losses give false successes above it.
LIGHT_TAIL = 0.1
# A single look's bound on an unbounded side needs this many rewards other than 0. Rare purchases undercover with fewer.
LEAST_EVENTS = 10
# `current` rests on the last three spans, and a span ends when the run has grown by this share.
CURRENT_SPAN = 1 / 8
# The share of the headroom by which today's policy may beat those of the stretch. Many actions in a short run.
POLICY_CHANGE = 0.4
# Headroom reaches this many standard errors of an action's level, and fewer of whatever varies with the context, which
# averages out. At 2, UCB stuck on the worse of two rates stops falsely in 9% of runs. With one error of the context's
# part, futility at twice a rate of 1% takes 7,000 steps.
HEADROOM_ERRORS, HEADROOM_CONTEXT_ERRORS = 2.5, 0.6
# `ceiling` allows this times noise * parameters / scores for a wrong model. Real tables stop falsely without it.
WRONG_MODEL = 2.5
# A contextual agent's inverse propensities are averaged over this many earlier decisions, to weight a difference.
WEIGHT_MEMORY = 32
# With late rewards, `current` scores only actions with this share of the highest propensity. Nightly updates among many
# like actions give intervals ten times as wide as the errors without it.
PLAYABLE = 0.1
# A sample understates a long tail, so a mean's skewness s is taken to be larger by this times s^2. Log-normal baskets
# (sigma 1.9) cover in 85% of runs without it.
UNSEEN_TAIL = 2.0
# Decisions have shown their late rewards once they are this many mean lags old. With delays of twice the window,
# futility fires falsely in most runs without it.
LATE_LAGS = 4.0
# No sequence rests on fewer units. With sessions of 50 rows, success fires falsely in a quarter of runs without it.
LEAST_UNITS = 30
