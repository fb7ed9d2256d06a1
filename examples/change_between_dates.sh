#!/bin/sh
# Finds the boats and cars that arrived or left between two dates, and counts the boats' changes in each marina.
set -eu
examples=$(dirname "$0")

rsdet change "$examples/harbour.tif" "$examples/harbour-later.tif" --out change.gpkg --preview change.png
rsdet count change.gpkg --zones "$examples/marinas.geojson" --classes ship --out change-per-marina.csv
