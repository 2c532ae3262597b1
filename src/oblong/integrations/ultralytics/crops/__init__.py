"""Crop training: its settings, and inference on whole large images."""
