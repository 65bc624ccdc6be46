"""A curve with a band, from one release."""
