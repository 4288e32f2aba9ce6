"""A plain `Document` in; text, matplotlib figures and one HTML page out."""
