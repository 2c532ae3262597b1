"""Aspect-ratio buckets, the steps of an epoch, and the resume state."""
