"""Figures of batches and plans."""
