#!/bin/sh
# Fine-tunes on polygons drawn over a raster, then detects and evaluates. A real run takes --time 10m or more.
set -eu
examples=$(dirname "$0")

rsdet train "$examples/harbour.tif" --labels "$examples/harbour.geojson" --out tuned --steps 12 --batch 2
rsdet detect "$examples/harbour.tif" --model tuned --out objects.gpkg
# Only the ground that training held out is scored.
rsdet eval "$examples/harbour.tif" --labels "$examples/harbour.geojson" --model tuned \
    --json scores.json --report report.html --errors errors.gpkg
