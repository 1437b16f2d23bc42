"""Feature selection: univariate screens, the selectors and their registry."""
