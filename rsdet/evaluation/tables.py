"""An evaluation's figures as rows of text, for the terminal and the report alike."""

from typing import Any

from rsdet.support.wording import counted

Table = tuple[list[str], list[list[str]], list[str] | None]  # header, rows, last row

_AP_COLUMNS = {"ap50_voc07": "AP50 VOC07", "ap50_voc12": "AP50 VOC12", "ap75": "AP75", "ap50_95": "AP50:95"}


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def class_table(summary: dict[str, Any]) -> Table:
    rows = [
        [
            name,
            f"{row['objects']:,}",
            *(percent(row[key]) for key in (*_AP_COLUMNS, "precision", "recall")),
            "-" if row["best_score"] is None else f"{row['best_score']:.2f}",
        ]
        for name, row in summary["classes"].items()
    ]
    objects = sum(row["objects"] for row in summary["classes"].values())
    means = ["mean", f"{objects:,}", *(percent(summary[f"m{key}"]) for key in _AP_COLUMNS), "", "", ""]
    return ["class", "objects", *_AP_COLUMNS.values(), "precision", "recall", "at score"], rows, means


def count_table(summary: dict[str, Any]) -> Table:
    rows = [
        [
            name,
            f"{row['objects']:,}",
            f"{row['count']:,}",
            f"{row['count_error']:+.1%}",
            "-" if row["length_error"] is None else f"{row['length_error']:.1%}",
            "-" if row["length_bias"] is None else f"{row['length_bias']:+.1%}",
        ]
        for name, row in summary["classes"].items()
    ]
    return ["class", "objects", "counted", "count error", "length error", "length bias"], rows, None


def range_table(title: str, ranges: dict[str, Any]) -> Table:
    rows = [[name, f"{row['objects']:,}", percent(row["map"])] for name, row in ranges.items()]
    return [title, "objects", "mAP50"], rows, None


def protocol_sentences(summary: dict[str, Any]) -> list[str]:
    protocol = summary["protocol"]
    split = f", {protocol['split']} split" if protocol["split"] else ""
    sentences = [
        f"Protocol: {protocol['dataset']}{split}; {protocol['unit']}: {protocol['scenes']:,}; "
        f"{protocol['ground_truth']}; polygon IoU {protocol['match']}; difficult objects {protocol['difficult']}; "
        f"{protocol['metric'].upper()} AP.",
        f"Detections: {protocol['detections']}.",
    ]
    if summary["trained_on"]:
        verb = "Scored, though" if protocol["includes_training_scenes"] else "Left out, because"
        sentences.append(f"{verb} the model was trained on them: {counted(len(summary['trained_on']), 'scene')}.")
    if summary["partly_labelled"]:
        sentences.append(
            f"Labelled only in part: {', '.join(summary['partly_labelled'])}. Ground that has many confident "
            "detections and no labels is not scored; give --aoi to say where the labels are complete."
        )
    sentences += [f"Not scored, as {reason}: {', '.join(names)}." for reason, names in summary["not_scored"].items()]
    return sentences
