"""Linear and tree policies, their file format, and tree search."""
