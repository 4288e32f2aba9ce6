"""Policy values and robust trees from logged data."""
