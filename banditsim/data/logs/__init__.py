"""Bandit logs in files: ours, plain tables, Vowpal Wabbit and the Open Bandit Pipeline."""
