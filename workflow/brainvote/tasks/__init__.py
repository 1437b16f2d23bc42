"""Prediction tasks: how a kind of target is encoded, calibrated and scored."""
