"""Vowpal Wabbit's single-action logs as tables: cb and cb_adf text, JSON and DSJSON. Outcomes are costs."""
