"""Tables, contexts and logs: every way that data comes in."""
