"""Oriented boxes from upright labels, learnt before the detector is trained."""
