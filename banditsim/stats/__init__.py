"""The statistics that the online and offline halves share."""
