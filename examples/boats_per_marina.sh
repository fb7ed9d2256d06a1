#!/bin/sh
# Counts the boats in each marina, as a table for a spreadsheet. The outer anchorage is off the imagery, so it gets no count.
set -eu
examples=$(dirname "$0")

rsdet detect "$examples/harbour.tif" --classes ship --out boats.gpkg
rsdet count boats.gpkg --zones "$examples/marinas.geojson" --out boats-per-marina.csv
