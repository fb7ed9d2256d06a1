"""Networks. They know tensors, never files or maps.

Shape letters: B images, C channels, H and W a map's size, R regions of interest (RoIs), K classes.
"""
