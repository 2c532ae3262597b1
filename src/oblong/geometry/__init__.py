"""Sizes, placements, labels and letterboxing. No file access and no randomness."""
