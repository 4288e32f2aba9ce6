"""Every tuned constant that changes a reported figure, each with the case that fails without it."""

# --- Intervals and monitors of a running experiment (cases of tools/calibrate_online.py).

# A sequence with no horizon mixes three normal mixtures, each tightest at about eight times these numbers of rows. Any
# shares are valid; they only say where the bounds are narrow. A policy's value is often judged within a few hundred
# decisions, and a difference between actions after thousands to millions.
MIXTURE_ROWS = (40.0, 1_000.0, 40_000.0)
VALUE_SHARES = (0.8, 0.15, 0.05)
DIFFERENCE_SHARES = (0.2, 0.6, 0.2)
# No sequence rests on a sample variance of fewer scores. Below it, skewed rewards pass the tail test by chance.
LEAST_SCORES = 50
# The tail test: the mean's skewness towards a side must be below this. Log-normal losses give false successes above it.
LIGHT_TAIL = 0.1
# A bound on a side with no limit needs this many rewards other than 0. Rare purchases undercover with fewer.
LEAST_EVENTS = 10
# A sample understates a long tail, so a mean's skewness s is taken to be larger by this times s^2. Log-normal baskets
# (sigma 1.9) cover in 85% of runs without it.
UNSEEN_TAIL = 2.0
# No sequence rests on fewer units. With sessions of 50 rows, success fires falsely in a quarter of runs without it.
LEAST_UNITS = 30
# A contextual agent's inverse propensities are averaged over this many earlier decisions, to weight a difference. Any
# power of two is valid.
WEIGHT_MEMORY = 32
# `Drift` moves each rank against its bets by this many standard errors. An agent favours actions whose rewards were
# lucky: without it, one run in seven on `anneal` raises a false alarm.
RANK_ERRORS = 0.5

# --- `ceiling`, the one figure that rests on the reward model.

# Headroom reaches this many standard errors of an action's level, and fewer of whatever varies with the context, which
# averages out. At 2, UCB stuck on the worse of two rates stops falsely in 9% of runs. With one error of the context's
# part, futility at twice a rate of 1% takes 7,000 steps.
HEADROOM_ERRORS = 2.5
HEADROOM_CONTEXT_ERRORS = 0.6
# It allows this times noise * parameters / scores for a wrong model. Real tables stop falsely without it.
WRONG_MODEL = 2.5
# Its sequence is tightest from about this many scores on. Futility on `cosine` stops a fifth later at 3,000.
CEILING_TIGHTEST_AT = 300

# --- Clipping.

# From this step on, the share of steps that may be forced falls as 1 / sqrt(step). Without that, their number and their
# cost could grow in proportion to the run.
BUDGET_SHRINKS_AFTER = 2_500

# --- Recognising a policy's training rows in a log.

# A log is taken to hold training rows only if unrelated rows would match as well with at most this chance.
FALSE_MATCH_RATE = 1e-3
# A log is too small to be checked if it could consist of training rows, and go unrecognised with more than this chance.
MISSED_MATCH_RATE = 0.05
# Of the sampled contexts that turn up, this share must have the same outcome. A few may have been corrected since.
LEAST_AGREEMENT = 0.9

# --- Searching for a tree.

# The default search is exact where its worst case is expected to take at most this long. Pruning usually cuts that to a
# tenth.
AFFORDABLE_SECONDS = 30.0
# Where a table is too wide for that, this many of its most promising features are searched.
KEPT_FEATURES = 24
# A feature with more categories is tested before it is split. The sets of this many are about as numerous as a number's
# thresholds, so they fit noise no better.
FEW_CATEGORIES = 8

# --- Replaying an agent on a log.

# Rejection sampling is exact where no propensity is below this share of an even one. It then keeps at least that share
# of the rows that an even log would give.
REPLAY_LEAST_SHARE = 0.1
# Elsewhere this share of the rows, those that the agent wants far more than the log did, is always kept.
REPLAY_QUANTILE = 0.05

# --- The gate.

# Each check fails this share of sound logs.
FALSE_ALARM_RATE = 0.002
# Actions that banditsim drew fit their propensities unless the log was changed, so their check can afford to be sure.
OWN_DRAWS_ALARM_RATE = 1e-6
# While late rewards still come with lags past a quarter of the run's age, each stands for this many still to come.
# That carries a steady flow of them on for eight more lengths of the run. With delays of twice the window, futility
# fires falsely in a quarter of runs without it.
LATE_PROJECTION = 30

# --- The statistics layer (cells of tools/calibrate_offline.py).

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
BOOSTING = {"learning_rate": 0.25, "num_leaves": 8, "min_data_in_leaf": 15, "lambda_l2": 1.0}
# Eight rows place each of their bins. Placing them by all rows takes a tenth of the time of `learn`.
BOOSTING_BINS = {"max_bin": 127, "bin_construct_sample_cnt": 1_000}
# Estimated propensities move this far towards the plain shares, which bounds a weight at 50 times
# its usual size. Without it one row can carry a whole estimate in the cells with estimated propensities.
SHRINKAGE = 0.02
# The lowest reward is taken for the lowest there can be once it occurs this often. Without it the families `sales` and
# `ratings` get bounds past the end of their range, or none.
FLOOR_REPEATS = 3

# --- `evaluate` (cells of tools/calibrate_offline.py).

# An absence is no chance once this many rows were due and none came: of an action in a region, or of the log's worst
# outcomes under a policy. At 3, sound logs with estimated propensities get bounds for missing support.
ROWS_DUE = 12.0
# From this share of the population without support on, a single number would mislead, and only bounds are given.
MOST_UNSUPPORTED = 0.1
# Estimated weights are balanced within strata of the predicted reward, of this many effective rows each. Without
# strata the cells with estimated propensities and a confounded reward fall short.
ROWS_PER_STRATUM = 40
# An estimate from fewer effective rows gets a warning, and no normal approximation is tested on it.
FEW_ROWS = 30
# The level of the test that a tail is lighter than exponential, which is made at each of several thresholds. At 5%, one
# log-normal sample in fifty passes, and gets a bound under shift that cannot hold.
TAIL_TEST_LEVEL = 0.01
# No tail is judged from fewer rows: its standard error is an approximation for many.
FEWEST_TAIL_ROWS = 10
# A heavy tail is capped where this share of the outcomes lies beyond. It is a convention, and the cap is always named.
CAPPED_SHARE = 0.01
# With estimated propensities, a verdict must survive leftover bias of this share of what the adjustment removed. It is
# a convention, so each result also says how much would undo it. Without it, the shapes `xor4` and `slanted` of
# tools/calibrate_interactions.py get false verdicts in most logs.
LEFTOVER_CONFOUNDING = 1 / 3
# The level of the test that an action changes the number of visits. It switches all figures from visits to units'
# totals, which should hardly ever happen by chance.
VISITS_TEST_LEVEL = 0.001
# A new population is uncovered once this many times the rows that chance would put outside the log's range are there.
# At 1, half of all samples from the logged population itself would be.
OUTSIDE_BY_CHANCE = 3
# Times are cut into the longest periods that give this many. Fewer would make the bound for a new one very wide.
WANTED_PERIODS = 6
# Standard errors by which a group must grow in the worst case to be named. Hundreds are tried, and some always grow.
FAVOURED_ERRORS = 3.5

# --- `learn` (cases of tools/calibrate_trees.py).

# The share of logs in which a tree that gains nothing is kept, and likewise a deeper or a robust one.
FALSE_SPLIT_RATE = 0.05
# A single action with less than this share of a tree's effective rows is no rival that a log can test it against,
# because the log followed the context too. Without it, `favourite` gets no split in three logs of four.
LEAST_RIVAL_ROWS = 0.1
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
# By how much new rows may pass a budget, in about 1 log in 40. At 0, even a large log would leave budget unused.
BUDGET_TOLERANCE = 0.01
# The groups in which a robust tree is to do better, with --across: the worst fifth.
WORST_GROUPS = 0.2

# --- Reward models (streams of tools/benchmarks/learning.py).

# A value is not believed if it lies this many times the range beyond it. At 20, an age of 999 flattens the slope of age
# for thousands of rows. At 1, log-normal features lose their largest values.
FAR_RANGES = 5.0
# That margin doubles with each further far value that is new, up to this. Without it, 4% of the rows of `cpu_small` are
# never learnt.
MOST_FAR_RANGES = 160.0
# The margin for a number's first values, whose range is that of the middle twelve of sixteen. At 5, sparse counts such
# as those of `spambase` are started again for nothing.
FIRST_FAR_RANGES = 15.0
# The first guess of the penalty on an item's own effect and slopes, in units of `ridge`. At 4, ids take what their
# features should explain, and a new item starts further from its mean.
ITEM_PENALTY = 24.0
# The widths of items grow with the log of the rows for each effect, over this. Without that, twenty articles with click
# rates of 2% to 8% cost twice the regret. At 1, thousands of films that seldom return are explored in vain.
ROWS_PER_EFFECT = 4.0
# An estimated penalty is at least this share of its first guess. Where a user meets a film again and rates it as
# before, the noise looks tiny, and without the limit new pairs are explored at a cost of a point of hit rate.
LEAST_PENALTY = 1 / 16

# The shifts of the mean error, in deviations of the noise, that the tests for a change bet on. Without the last, a
# click rate that falls from 3% to 1% goes unnoticed.
CHANGE_SHIFTS = (0.8, 0.24, 0.07)
# The multiples of a fit's recent movement that two more tests bet on. Without them, a slowly turning hyperplane costs
# 1.6 times the mistakes.
TREND_MULTIPLES = (1.5, 4.0)
# Evidence must pass the log of these odds times the action's rows, so that each doubling of a still run raises a false
# alarm with about the same small chance. After n changes the odds are divided by (n + 1)^2, down to the least. With
# a least of 1, the errors of a model that is starting again raise further alarms.
CHANGE_ODDS = 500.0
LEAST_CHANGE_ODDS = 10.0
# The first alarm of a test on the trend needs so many times the odds. A linear fit to a curved relation moves as its
# agent learns where to play, and would be taken for a change on real tables.
TREND_ODDS = 100.0
# Runs of errors count as evidence once they have foretold the opposite error of the next action by this sum of
# products. Without that, electricity prices cost a tenth more mistakes.
OPPOSED_ERRORS = 10.0
# Where successes come sooner than zeros, the threshold rises by the errors that are still on their way, times
# this and a term for the fit's bias. Without the rise, the first zeros are taken for a change.
IN_FLIGHT_ALLOWANCE = 2.0
# After a change, old rows keep the weight of this share of the rows that it took to detect, so a faint change costs
# little.
KEPT_AFTER_CHANGE = 0.2
# A world that has changed may change again. The half-life is then this share of the time that the last change took to
# come, and grows by the second share of each later row. Without it, seasonal rates cost a quarter more regret.
HALF_LIFE_AFTER_CHANGE = 0.25
HALF_LIFE_GROWTH = 0.2

# --- A world fitted to a log.

# The share of logs without any effect in which one is fitted. At the usual shrinkage, a third of them get one:
# test_noise_in_a_log_does_not_become_an_effect, and test_noise_in_a_log_does_not_become_personalisation.
FALSE_EFFECT_RATE = 0.05
