"""One experiment served over HTTP to many workers, and the client that calls it."""
