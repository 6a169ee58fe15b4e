"""Fill the gaps in a live table of series, from the other series and from each one's own past."""
