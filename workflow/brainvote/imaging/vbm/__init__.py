"""Voxel-based morphometry (VBM): modulated tissue maps in template space from T1 scans."""
