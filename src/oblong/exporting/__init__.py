"""Writing letterboxed images and their labels to disk."""
