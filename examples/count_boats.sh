#!/bin/sh
# Counts and measures the boats in a marina, and reads the result back through GDAL.
set -eu
examples=$(dirname "$0")

rsdet detect "$examples/harbour.tif" --classes ship --out boats.gpkg --preview boats.png
python - <<'END'
import pyogrio  # GDAL; `ogrinfo boats.gpkg -sql ...` does the same

query = "SELECT count(*) AS boats, round(avg(length_m), 1) AS mean_m, max(length_m) AS longest_m FROM boats"
print(pyogrio.read_dataframe("boats.gpkg", sql=query).to_string(index=False))
END
