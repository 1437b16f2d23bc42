"""Image I/O, resampling, smoothing and registration, shared by TBSS and VBM."""
