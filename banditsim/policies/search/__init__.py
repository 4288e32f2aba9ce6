"""Finding the tree with the largest total score. The search sees features and scores, and nothing of bandits."""

from banditsim.policies.search.methods import search_tree

__all__ = ["search_tree"]
