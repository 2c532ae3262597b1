"""Dataset formats. A format is a `DatasetFormat` subclass in one module, with one entry in `registry.FORMATS`."""
