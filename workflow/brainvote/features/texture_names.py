"""Names and order of the texture features, which the input check imports without numba."""

GLCM_DISTANCES = (1, 2, 3, 4, 5, 6)
# In an axial slice, 0° points to the subject's right and 90° to the front.
GLCM_ANGLES = (0, 45, 90, 135)
GLCM_FEATURE_NAMES = (
    "angular_second_moment",
    "variance",
    "inverse_difference_moment",
    "sum_average",
    "sum_variance",
    "contrast",
    "entropy",
    "correlation",
    "difference_average",
    "sum_entropy",
    "difference_entropy",
    "difference_variance",
)
GGCM_FEATURE_NAMES = (
    "small_gradient_advantage",
    "large_gradient_advantage",
    "grey_inhomogeneity",
    "gradient_inhomogeneity",
    "energy",
    "grey_average",
    "gradient_average",
    "grey_sd",
    "gradient_sd",
    "correlation",
    "grey_entropy",
    "gradient_entropy",
    "mixed_entropy",
    "inertia",
    "inverse_difference_moment",
)
TEXTURE_FEATURE_NAMES = [
    f"glcm_{feature}_d{distance}_{angle}deg"
    for distance in GLCM_DISTANCES
    for angle in GLCM_ANGLES
    for feature in GLCM_FEATURE_NAMES
] + [f"ggcm_{feature}" for feature in GGCM_FEATURE_NAMES]
