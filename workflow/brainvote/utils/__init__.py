"""Array types, errors, file I/O, serialization, caching, hashing and library versions."""
