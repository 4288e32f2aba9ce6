"""Settings as plain values, from TOML files and flags: what scenario files and the service's file share."""
