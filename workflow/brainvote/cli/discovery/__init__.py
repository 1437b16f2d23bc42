"""Dataset discovery for `brainvote init`: participants, image series and the study draft."""
