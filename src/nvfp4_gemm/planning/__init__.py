"""Validation, choice of kernel and launch parameters. Nothing here asks whether a device is real."""
