"""Imputation, scaling, removal of confounds and sites, PCA and Gram matrices."""
