"""The Python API: boats by length, and the way that most of them lie."""

from pathlib import Path

import pandas as pd

import rsdet

boats = rsdet.detect(Path(__file__).with_name("harbour.tif"), classes=["ship"])
print(pd.cut(boats.length_m, [0, 6, 9, 12, 100]).value_counts(sort=False))
print(f"{len(boats)} boats, with a median azimuth of {boats.azimuth.median():.0f} degrees")
