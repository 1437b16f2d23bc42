"""Reading, validating and resolving a study's config."""
