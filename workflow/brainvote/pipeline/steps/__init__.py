"""The step functions, in one module for each file in workflow/rules.

A job imports the whole module of its step. So these modules import only the standard library and
light brainvote modules at the top, and each function imports the libraries that it needs.
"""
