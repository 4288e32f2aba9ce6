"""Tables in any format, read as columns that are typed on request."""
