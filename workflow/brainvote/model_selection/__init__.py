"""The grid search, and the undersampling of its tuning sets."""
