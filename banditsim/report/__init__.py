"""Plain tables in; text, plots and one HTML page out."""
