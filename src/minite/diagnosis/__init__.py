"""Tools that measure a gap and find where it comes from."""
