"""Classification data from files, OpenML and river."""
