"""Sizes past which input is refused. docs/limits.md gives the reason for each."""

from banditsim.errors import LimitError

ACTIONS = 1_000
COMPARED_ACTIONS = 64
CATEGORIES = 1_000
ALL_DISTINCT_LABELS = 50
ENCODED_FEATURES = 2_000
MODEL_CELLS = 50_000_000
PRODUCTS = 5_000
EFFECTS = 4_000_000
CANDIDATE_CELLS = 400_000_000
TREE_DEPTH = 8
POLICY_BYTES = 200_000_000
GRID_CELLS = 1_000
LOOKS = 1_000
STUDY_ROWS = 2_000_000
SCENARIO_CHARACTERS = 1_000_000
LOG_BYTES = 3_000_000_000
CONTEXT_SIZE = 1e50
REWARD_SIZE = 1e18
OUTCOME_SIZE = 1e50
LEAST_PROPENSITY = 1e-30


def check_limit(what: str, size: int, limit: int, hint: str) -> None:
    if size > limit:
        raise LimitError(f"{what}: {size:,} is past the limit of {limit:,}. {hint}")
