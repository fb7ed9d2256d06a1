#!/bin/sh
# Detects, reviews the boxes, and trains on the reviewed layer. A real run takes --time 10m or more.
set -eu
examples=$(dirname "$0")

rsdet detect "$examples/harbour.tif" --min-score 0.2 --out boxes.gpkg

# You would now open boxes.gpkg in QGIS and set each box's `review`. Here the scene's true labels do that.
python - "$examples/harbour.geojson" <<'END'
import sys

import geopandas

boxes = geopandas.read_file("boxes.gpkg", layer="boxes")
truth = geopandas.read_file(sys.argv[1]).to_crs(boxes.crs)
for name, same_class in boxes.groupby("class"):
    real = truth[truth["class"] == name].union_all()
    is_real = same_class.intersection(real).area > same_class.area / 2
    boxes.loc[same_class.index, "review"] = is_real.map({True: "accepted", False: "rejected"})
boxes.to_file("reviewed.gpkg")
END

rsdet train "$examples/harbour.tif" --labels reviewed.gpkg --out retrained --steps 4 --batch 2
rsdet detect "$examples/harbour.tif" --model retrained --out better.gpkg
