"""Augmentation options and random batch layouts. This package reads and writes no pixels."""
