"""Online estimators. Each reads settled decisions in order, keeps its own sums, and may stop the experiment."""
