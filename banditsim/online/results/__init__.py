"""How an experiment stands: intervals, the trace, words and charts."""
