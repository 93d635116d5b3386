"""From records to a committed dataset."""
