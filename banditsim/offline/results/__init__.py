"""What `evaluate` returns, and its words and charts."""
