"""Writes boxes as each labelling tool does, with no code of rsdet's.

A writer takes the boxes of each image, as (cx, cy, w, h, clockwise degrees, class), and the images' size. It returns
the text of each file, with None for an image.
"""

import base64
import functools
import io
import json
import math
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import pycocotools.mask
import shapely
from PIL import Image

NAMES = ["fishing boat", "bac à voile", "R&D 1"]
WRITERS, UPRIGHT, RASTERISED = {}, set(), set()


def writer(name, *kinds):
    def register(function):
        WRITERS[name] = function
        for kind in kinds:
            kind.add(name)
        return function

    return register


def corners(box):
    cx, cy, w, h, degrees, _ = box
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = ((-w / 2, -h / 2), (w / 2, -h / 2), (w / 2, h / 2), (-w / 2, h / 2))
    return [[round(cx + x * cos - y * sin, 3), round(cy + x * sin + y * cos, 3)] for x, y in offsets]


def outline(box):
    """Six points, from another start, of which two lie within the box's edges."""
    a, b, c, d = corners(box)
    return [[(a[0] + b[0]) / 2, (a[1] + b[1]) / 2], b, c, list(box[:2]), d, a]


def flat(points):
    return [value for point in points for value in point]


def enclosing(box):
    xs, ys = zip(*corners(box), strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def unturned(box):
    cx, cy, w, h, *_ = box
    return cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2


def mask(box, size):
    y, x = np.mgrid[: size[1], : size[0]] + 0.5
    return shapely.contains_xy(shapely.Polygon(corners(box)), x, y)


def runs(pixels):
    edges = np.flatnonzero(np.diff(pixels, prepend=False))
    return np.diff([0, *edges, len(pixels)]).tolist()


def cropped(box, size):
    rows, columns = np.nonzero(pixels := mask(box, size))
    left, top = int(columns.min()), int(rows.min())
    return left, top, pixels[top : rows.max() + 1, left : columns.max() + 1]


def compressed(counts):
    return pycocotools.mask.frPyObjects({"size": [1, 1], "counts": counts}, 1, 1)["counts"].decode()


def tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def lines(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def images(scenes, folder="images/"):
    return {f"{folder}{name}.jpg": None for name in scenes}


@writer("dota")
def dota(scenes, size):
    texts = {
        f"labelTxt/{name}.txt": lines([*flat(corners(box)), box[5], 0] for box in boxes)
        for name, boxes in scenes.items()
    }
    return texts | images(scenes)


def yolo(points, labels, pictures, others):
    def write(scenes, size):
        def row(box):
            return [NAMES.index(box[5]), *(f"{value / size[at % 2]:.6f}" for at, value in enumerate(points(box)))]

        texts = {f"{labels}{name}.txt": lines(map(row, boxes)) for name, boxes in scenes.items()}
        return texts | images(scenes, pictures) | others(scenes)

    return write


def centred(box):
    left, top, right, bottom = enclosing(box)
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def listed(pattern, scenes):
    return lines([pattern.format(name)] for name in scenes)


LISTED, NUMBERED = lines([name] for name in NAMES), "".join(f"  {at}: {name}\n" for at, name in enumerate(NAMES))
NOTES = json.dumps({"categories": [{"id": at, "name": name} for at, name in enumerate(NAMES)], "info": {}})
ROBOFLOW = f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n\nnc: 3\nnames: {NAMES}\n"
writer("yolo ultralytics oriented")(
    yolo(
        lambda box: flat(corners(box)),
        "labels/val/north/",
        "images/val/north/",
        lambda _: {"data.yaml": f"path: /content/boats\nval: images/val\ntest:\nnames:\n{NUMBERED}"},
    )
)
writer("yolo roboflow outlines")(
    yolo(
        lambda box: flat(outline(box)),
        "valid/labels/",
        "valid/images/",
        lambda _: {"data.yaml": ROBOFLOW, "README.roboflow.txt": "Exported on May 3, 2024 at 10:15\n12 3 4 5"},
    )
)
writer("yolo label studio")(
    yolo(
        lambda box: flat(corners(box)),
        "labels/8a3f2c1d__",
        "images/",
        lambda _: {"classes.txt": LISTED, "notes.json": NOTES},
    )
)
writer("yolo labelimg", UPRIGHT)(yolo(centred, "", "", lambda _: {"classes.txt": LISTED}))
writer("yolo cvat darknet", UPRIGHT)(
    yolo(
        centred,
        "obj_train_data/",
        "obj_train_data/",
        lambda scenes: {
            "obj.names": LISTED,
            "obj.data": "classes = 3\ntrain = data/train.txt\nnames = data/obj.names\n",
            "train.txt": listed("data/obj_train_data/{}.jpg", scenes),
        },
    )
)
writer("yolo roboflow darknet", UPRIGHT)(yolo(centred, "valid/", "valid/", lambda _: {"valid/_darknet.labels": LISTED}))


def coco(annotate, file="annotations/instances_default.json", pictures="images/default/"):
    def write(scenes, size):
        content = {
            "licenses": [{"name": "", "id": 0}],
            "categories": [{"id": at + 1, "name": name, "supercategory": ""} for at, name in enumerate(NAMES)],
            "images": [
                {"id": at, "file_name": f"{name}.jpg", "width": size[0], "height": size[1]}
                for at, name in enumerate(scenes)
            ],
            "annotations": [
                {"image_id": at, "category_id": NAMES.index(box[5]) + 1, "iscrowd": 0, **annotate(box, size)}
                for at, boxes in enumerate(scenes.values())
                for box in boxes
            ],
        }
        return {file: json.dumps(content, indent=1)} | images(scenes, pictures)

    return write


def xywh(edges):
    return [edges[0], edges[1], edges[2] - edges[0], edges[3] - edges[1]]


def coco_mask(encode, **others):
    @functools.cache
    def annotate(box, size):
        counts = encode(runs(mask(box, size).T.ravel()))
        return {"bbox": xywh(enclosing(box)), "segmentation": {"size": size[::-1], "counts": counts}, **others}

    return annotate


writer("coco cvat rotation")(
    coco(
        lambda box, _: {
            "bbox": xywh(unturned(box)),
            "segmentation": [],
            "attributes": {"occluded": False, "rotation": box[4] % 360},
        }
    )
)
writer("coco roboflow outlines")(
    coco(
        lambda box, _: {"bbox": xywh(enclosing(box)), "segmentation": [flat(outline(box))]},
        "valid/_annotations.coco.json",
        "valid/",
    )
)
writer("coco upright", UPRIGHT)(coco(lambda box, _: {"bbox": xywh(enclosing(box))}, "result.json", "images/"))
writer("coco detectron2 edges", UPRIGHT)(coco(lambda box, _: {"bbox": enclosing(box), "bbox_mode": 0}))
writer("coco detectron2 turned")(coco(lambda box, _: {"bbox": [*box[:4], -box[4]], "bbox_mode": 4}))
writer("coco five numbers")(coco(lambda box, _: {"bbox": box[:5]}))
writer("coco turned beside upright")(coco(lambda box, _: {"bbox": xywh(enclosing(box)), "rbox": box[:5]}))
writer("coco pairs")(coco(lambda box, _: {"bbox": xywh(enclosing(box)), "segmentation": {}, "poly": outline(box)}))
writer("coco cvat masks", RASTERISED)(coco(coco_mask(list, iscrowd=1, attributes={"occluded": False})))
writer("coco compressed masks", RASTERISED)(coco(coco_mask(compressed)))


def cvat(shape):
    def write(scenes, size):
        labels = "".join(tags(label=tags(name=escape(name), type="any")) for name in NAMES)
        body = "".join(
            f'<image id="{at}" name="{name}.jpg" width="{size[0]}" height="{size[1]}">\n<tag label="cloudy"/>\n'
            + "".join(shape(box, f"label={quoteattr(box[5])}", size, group + 1) for group, box in enumerate(boxes))
            + "</image>\n"
            for at, (name, boxes) in enumerate(scenes.items())
        )
        text = tags(annotations=tags(version=1.1, meta=tags(job=tags(labels=labels))) + body)
        return {"annotations.xml": f'<?xml version="1.0" encoding="utf-8"?>\n{text}'} | images(scenes)

    return write


def cvat_box(edges, label, more):
    return '<box {} occluded="0" xtl="{}" ytl="{}" xbr="{}" ybr="{}" {}/>\n'.format(label, *edges, more)


def cvat_polygon(box, label, _, group):
    points = ";".join(f"{x},{y}" for x, y in outline(box))
    around = cvat_box(enclosing(box), label, f'group_id="{group}"')
    return f'{around}<polygon {label} points="{points}" group_id="{group}"/>\n'


def cvat_mask(box, label, size, _):
    left, top, pixels = cropped(box, size)
    place = f'left="{left}" top="{top}" width="{pixels.shape[1]}" height="{pixels.shape[0]}"'
    return f'<mask {label} rle="{", ".join(map(str, runs(pixels.ravel())))}" {place}/>\n'


writer("cvat boxes")(cvat(lambda box, label, *_: cvat_box(unturned(box), label, f'rotation="{box[4] % 360:.2f}"')))
writer("cvat outlines grouped with their boxes")(cvat(cvat_polygon))
writer("cvat masks", RASTERISED)(cvat(cvat_mask))
writer("cvat ellipses")(
    cvat(
        lambda box, label, *_: (
            f'<ellipse {label} cx="{box[0]}" cy="{box[1]}" rx="{box[2] / 2}" ry="{box[3] / 2}" rotation="{box[4]}"/>\n'
        )
    )
)


def voc(shape):
    def write(scenes, size):
        texts = {
            f"Annotations/{name}.xml": tags(
                annotation=tags(filename=f"{name}.jpg", size=tags(width=size[0], height=size[1], depth=""))
                + "".join(f"\n{tags(object=shape(box) + tags(name=escape(box[5]), difficult=0))}" for box in boxes)
            )
            for name, boxes in scenes.items()
        }
        return texts | images(scenes, "JPEGImages/") | {"ImageSets/Main/default.txt": listed("{}", scenes)}

    return write


def bndbox(edges):
    return tags(bndbox=tags(**dict(zip(("xmin", "ymin", "xmax", "ymax"), edges, strict=True))))


def turned(parent, names, angle):
    return lambda box: tags(**{parent: tags(**dict(zip(names.split(), [*box[:4], angle(box[4])], strict=True)))})


def numbered(points, pattern="{axis}{number}", start=1):
    return "".join(
        tags(**{pattern.format(axis=axis, number=number): value})
        for number, point in enumerate(points, start)
        for axis, value in zip("xy", point, strict=True)
    )


def around(shape):
    return lambda box: bndbox(enclosing(box)) + shape(box)


for dialect, shape in {
    "cvat rotation": lambda box: (
        bndbox(unturned(box)) + tags(attributes=tags(attribute=tags(name="rotation", value=box[4] % 360)))
    ),
    "cvat labelme": lambda box: tags(
        polygon="".join(tags(pt=tags(x=x, y=y)) for x, y in corners((*box[:4], 0, ""))) + tags(username=""),
        attributes=f"rotation={box[4] % 360}, colour=red",
    ),
    "rolabelimg": turned("robndbox", "cx cy w h angle", lambda degrees: math.radians(degrees % 180)),
    "shiprsimagenet": around(turned("rotated_box", "cx cy width height rot", math.radians)),
    "other tags in degrees": turned("rbox", "x_center y_center box_w box_h theta", float),
    "ssdd": lambda box: tags(rotated_bndbox=tags(rotated_bbox_theta=999) + numbered(corners(box))),
    "corners from nought": lambda box: tags(bndbox=numbered(corners(box), "{axis}_{number}", 0)),
    "roboflow outlines": around(lambda box: tags(polygon=numbered(outline(box)))),
    "nested points": around(lambda box: tags(polygon="".join(tags(pt=tags(x=x, y=y)) for x, y in outline(box)))),
    "named corners": lambda box: tags(
        **{tag: tags(x=x, y=y) for tag, (x, y) in zip(("lt", "rt", "rb", "lb"), corners(box), strict=True)}
    ),
    "points as attributes": around(
        lambda box: tags(polygon="".join(f'<point x="{x}" y="{y}"/>' for x, y in corners(box)))
    ),
    "points as one list": around(lambda box: tags(rotated_bbox=corners(box))),
    "length and width": around(turned("obb", "centerX centerY length width rotationAngle", float)),
    "points as text": lambda box: tags(points="".join(tags(point=f"{x},{y}") for x, y in corners(box))),
}.items():
    writer(f"voc {dialect}")(voc(shape))
writer("voc upright", UPRIGHT)(voc(lambda box: bndbox(enclosing(box))))


def labelme(shape):
    def write(scenes, size):
        header = {"version": "5.5.0", "flags": {}, "imageData": None, "imageWidth": size[0], "imageHeight": size[1]}
        texts = {
            f"{name}.json": json.dumps(
                header
                | {"imagePath": f"..\\{name}.jpg"}
                | {"shapes": [{"label": box[5], "group_id": None, "flags": {}, **shape(box, size)} for box in boxes]},
                indent=1,
            )
            for name, boxes in scenes.items()
        }
        return texts | images(scenes, "")

    return write


def labelme_mask(box, size):
    left, top, pixels = cropped(box, size)
    Image.fromarray(pixels.astype(np.uint8)).save(png := io.BytesIO(), "PNG")
    points = [[left, top], [left + pixels.shape[1] - 1, top + pixels.shape[0] - 1]]
    return {"shape_type": "mask", "points": points, "mask": base64.b64encode(png.getvalue()).decode()}


writer("labelme outlines")(labelme(lambda box, _: {"shape_type": "polygon", "points": outline(box), "mask": None}))
writer("labelme masks", RASTERISED)(labelme(labelme_mask))
writer("labelme rectangles drawn backwards", UPRIGHT)(
    labelme(lambda box, _: {"shape_type": "rectangle", "points": [enclosing(box)[2:], enclosing(box)[:2]]})
)
writer("x-anylabeling")(
    labelme(lambda box, _: {"shape_type": "rotation", "points": corners(box), "direction": math.radians(box[4])})
)


def per_cent(point, size):
    return [100 * point[0] / size[0], 100 * point[1] / size[1]]


def studio_rectangle(box, size):
    values = [*per_cent(corners(box)[0], size), *per_cent(box[2:4], size), box[4] % 360]
    return dict(zip(("x", "y", "width", "height", "rotation"), values, strict=True))


def label_studio(values, address, minimal=False):
    def write(scenes, size):
        tasks, frame = [], {"original_width": size[0], "original_height": size[1]}
        for at, (name, boxes) in enumerate(scenes.items()):
            data, regions = {"image": address.format(name)}, [values(box, size) for box in boxes]
            if minimal:
                tasks.append(
                    data | {"id": at, "label": [frame | parts[0] for parts in regions], "annotation_id": at + 1}
                )
                continue
            result = [frame | {"id": f"r{n}", "value": value} for n, parts in enumerate(regions) for value in parts]
            result.append({"id": "weather", "type": "choices", "value": {"choices": ["cloudy"]}})
            annotations = [{"result": result, "was_cancelled": False}, {"result": [], "was_cancelled": True}]
            tasks.append({"id": at, "data": data, "annotations": annotations, "predictions": []})
        return {"project-1-at-2024-05-03.json": json.dumps(tasks, indent=1)} | images(scenes)

    return write


def labelled_rectangle(box, size):
    return [studio_rectangle(box, size) | {"rectanglelabels": [box[5]]}]


writer("label studio rectangles")(label_studio(labelled_rectangle, "/data/upload/1/8a3f2c1d-{}.jpg"))
writer("label studio json-min")(label_studio(labelled_rectangle, "/data/local-files/?d=boats/{}.jpg", minimal=True))
writer("label studio labels apart from shapes")(
    label_studio(
        lambda box, size: [studio_rectangle(box, size), studio_rectangle(box, size) | {"labels": [box[5]]}],
        "s3://bucket/{}.jpg",
    )
)
writer("label studio outlines")(
    label_studio(
        lambda box, size: [{"points": [per_cent(point, size) for point in outline(box)], "polygonlabels": [box[5]]}],
        "https://example.org/{}.jpg?signature=1",
    )
)


def random_boxes(rng, count, size):
    """Each lies wholly on its image."""
    low, high = (48, 48, 50, 16, -180), (size[0] - 48, size[1] - 48, 80, 30, 180)
    return [(*row, NAMES[at % 3]) for at, row in enumerate(rng.uniform(low, high, (count, 5)).round(2).tolist())]


def save(root, texts, size, picture=None):
    """`picture` is the content of every image."""
    if picture is None:
        Image.new("RGB", size, "grey").save(buffer := io.BytesIO(), "JPEG")
        picture = buffer.getvalue()
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(picture if text is None else text.encode())
    return root
