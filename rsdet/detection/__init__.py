"""From a scene to tiles, to boxes, to merged objects."""
