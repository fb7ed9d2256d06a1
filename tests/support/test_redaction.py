from pathlib import Path, PureWindowsPath

import pytest

from rsdet.support.redaction import cause_of, display_name, is_remote, redact

SOURCES = {
    "https://host/a.tif?sv=1&sig=SECRET": "https://host/a.tif",
    "https://host/a.tif?SECRET": "https://host/a.tif",
    "https://host/my scene.tif?sig=SECRET%3D": "https://host/my scene.tif",
    "https://me:SECRET@host:8080/a.tif": "https://host:8080/a.tif",
    "https://me@work:SECRET@SECRET@host/a@2x.tif": "https://host/a@2x.tif",
    "https://SECRET@host/a.tif": "https://host/a.tif",
    "/vsicurl/https://me:SECRET@host/a.tif?sig=SECRET": "/vsicurl/https://host/a.tif",
    "/vsicurl?cookie=SECRET&url=https%3A%2F%2Fhost%2Fa.tif%3Fsig%3DSECRET": "/vsicurl/https://host/a.tif",
    "zip+https://host/a.zip?sig=SECRET!b.tif": "zip+https://host/a.zip",
    "WMS:https://host/wms?key=SECRET": "WMS:https://host/wms",
    "https://host/a.gpkg?sig=SECRET|layername=boats": "https://host/a.gpkg|layername=boats",
    "PG:dbname=port password='SECRET SECRET' table=boats": "PG:dbname=port password=*** table=boats",
    Path("https://me:SECRET@host/a.tif?sig=SECRET"): str(Path("https://host/a.tif")),
    PureWindowsPath("https://me:SECRET@host/a.tif?sig=SECRET"): r"https:\host\a.tif",
}


@pytest.mark.parametrize(("source", "name"), SOURCES.items())
def test_a_source_is_named_without_its_secret(source, name):
    assert display_name(source) == name
    for text in (f"{source}", f"'{source}' not recognized", f"Cannot open {source}: HTTP 403."):
        assert "SECRET" not in redact(text)


@pytest.mark.parametrize("path", ["what?.tif", "a?b=c.tif", r"C:\data\me@work\a.tif", "/data/vsitor/a.tif", "#1.tif"])
def test_a_local_path_is_named_as_it_was_given(path):
    assert display_name(path) == path
    assert not is_remote(path)


def test_the_rest_of_an_error_is_kept():
    error = OSError(
        "Max retries with url: /a.tif?sig=SECRET (refused).\n  Is https://host/b.tif?x=SECRET, or c, there?"
    )
    assert cause_of(error) == "Max retries with url: /a.tif (refused). Is https://host/b.tif, or c, there?"
