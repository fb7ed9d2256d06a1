"""One module for each label format. Each but `layer` has a `FORMAT`, which is a `reading.LabelFormat`."""

from rsdet.datasets.formats import coco, cvat, dota, label_studio, labelme, voc, yolo

FORMATS = {
    "coco": coco.FORMAT,
    "cvat": cvat.FORMAT,
    "label-studio": label_studio.FORMAT,
    "yolo": yolo.FORMAT,
    "labelme": labelme.FORMAT,
    "voc": voc.FORMAT,
    "dota": dota.FORMAT,
}
