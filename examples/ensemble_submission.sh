#!/bin/sh
# Splits a dataset, trains on it, and writes a DOTA submission from an ensemble of that model and the bundled one.
set -eu
examples=$(dirname "$0")

rsdet split "$examples/harbour.tif" --labels "$examples/harbour.geojson" --out tiles --tile 256 --val 0.3
rsdet train tiles --out run --steps 5 --batch 2
# The run ends calibrated on tiles/val, and the bundled model carries a calibration too.
rsdet eval tiles --model run --model strip-rcnn-n --submission task1.zip
