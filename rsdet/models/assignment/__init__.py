"""Which anchors and RoIs stand for which objects in training."""
