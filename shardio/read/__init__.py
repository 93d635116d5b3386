"""From stored frames to records and padded arrays, without torch."""
