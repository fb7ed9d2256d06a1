"""Each label format to one labelled-scene type, and splitting into tiles."""
