"""The one place where dataset bytes are read and written."""
