"""Learning a robust tree from a log, and judging it on rows that it did not see."""

from banditsim.offline.learning.learner import learn_tree

__all__ = ["learn_tree"]
