"""File access and image decoding, within the input limits."""
