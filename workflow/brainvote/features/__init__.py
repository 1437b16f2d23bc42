"""Feature groups, the sources that provide them, and the features computed from images."""
