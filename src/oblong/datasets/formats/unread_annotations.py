"""Detection of annotation files near images that have no labels."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache

from oblong.datasets import split_names
from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.formats.yolo.label_parser import YOLO_ROW, has_numeric_rows
from oblong.datasets.scanner import DatasetScanner
from oblong.errors import FileError

_EXPORT = "export the labels as COCO JSON or YOLO"
_ROBOFLOW_EXPORT = "export the dataset from Roboflow as COCO JSON or YOLOv8"
_OPEN_DIRECTLY = "give its path, with images= or --images if its images are elsewhere"
_OPEN_DIRECTORY = "give the path of its directory, with images= or --images if its images are elsewhere"
_MISPLACED_YOLO = "looks like YOLO labels; give `labels` the same subdirectories as `images`"
_SIGNATURES = (
    (rb"<annotations\b", "CVAT XML", "export the task from CVAT as COCO 1.0 or Ultralytics YOLO"),
    (rb"<bndbox\b", "Pascal VOC XML", _OPEN_DIRECTORY),
    (rb'"shape_type"', "LabelMe JSON", _OPEN_DIRECTORY),
    (rb'"category_id"', "COCO JSON", _OPEN_DIRECTLY),
    (rb"shape_attributes", "a VGG Image Annotator project", "export it from VIA in COCO format"),
    (rb'"(?:rectangle|polygon|brush)labels"', "Label Studio JSON", "export it from Label Studio as COCO or YOLO"),
    (rb'"classTitle"', "Supervisely JSON", "export it from Supervisely as COCO"),
    (rb'"coordinates"\s*:\s*\{', "Create ML JSON", _ROBOFLOW_EXPORT),
    (rb"(?i)\.(?:jpe?g|png|bmp) \d+,\d+,\d+,\d+,\d+", "a Keras YOLO annotation list", _ROBOFLOW_EXPORT),
    (rb"<loc_?\d+>", "PaliGemma or Florence JSONL", _ROBOFLOW_EXPORT),
    (rb"image/object/bbox|image/encoded", "a TFRecord", _ROBOFLOW_EXPORT),
    (rb"(?m)^[A-Za-z_]+(?: -?[\d.]+){14}", "KITTI labels", _EXPORT),
    (
        rb'(?i)["<](?:(?:b|gt)?box(?:es|2d)?|bounding_?box(?:es)?|polygons?|segmentation|keypoints|x_?min)'
        rb'(?:"\s*:|[ >])'
        rb"|\A[^\n]{0,200}[,;\t](?:bbox\w{0,9}|x_?min)[,;\t\r\n]",
        "annotations in an unsupported format",
        _EXPORT,
    ),
)
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".odgt", ".xml", ".txt", ".csv", ".tsv", ".tfrecord", ".record", ".mat")
_PER_IMAGE_SUFFIXES = (".json", ".xml", ".txt")
_ANNOTATION_NAME = re.compile(r"(?i)annot|label|mask|segment|ground.?truth|\bgts?\b")
_CLASS_TABLE_NAME = re.compile(r"(?i)(?:label|class).*\.[ct]sv$")
_MIN_ID_LENGTH = 6  # A shorter stem may equal a coordinate or a word by chance.
_SAMPLE_SIZE = 20


def identify_format(sample: bytes) -> str | None:
    """Return the format of a file's `sample` and the fix, as the end of an error message, or None."""
    return next((f"looks like {name}; {fix}" for pattern, name, fix in _SIGNATURES if re.search(pattern, sample)), None)


def exclude_unread_images(builder: DatasetBuilder, files: Sequence[str | None]) -> None:
    """Exclude each image that has no entry in `files`, but has objects in a file of another format.

    Such a file is beside the image or among `files`. labelImg writes one when its format is switched during labeling.
    """
    if all(files) or not any(files):
        return
    scanner, suffix = builder.scanner, os.path.splitext(next(filter(None, files)))[1].lower()
    other_suffixes = tuple(other for other in _PER_IMAGE_SUFFIXES if other != suffix)
    # Splits may reuse a stem, so a label directory counts only for the image directories that it has labels for.
    label_directories: dict[str, dict[str, None]] = {}
    for path, file in zip(builder.paths, files, strict=True):
        if file:
            label_directories.setdefault(path.rpartition(os.sep)[0], {})[file.rpartition(os.sep)[0]] = None

    @cache
    def index_other_files(image_directory: str) -> dict[str, list[str]]:
        files_by_stem: dict[str, list[str]] = {}
        for directory in {image_directory: None} | label_directories.get(image_directory, {}):
            for name in split_names.filter_by_suffix(scanner.list_directory(directory).files, other_suffixes):
                files_by_stem.setdefault(split_names.get_stem(name), []).append(os.path.join(directory, name))
        return files_by_stem

    for index in [index for index, file in enumerate(files) if not file]:
        directory, _, image_name = builder.paths[index].rpartition(os.sep)
        candidates = index_other_files(directory).get(split_names.get_stem(image_name), [])
        if other_file := next((file for file in candidates if _has_objects(scanner.sniff_file(file))), None):
            cause = f"was not read, because the labels are read from {suffix} files; convert it to that format"
            builder.exclude_image(index, "mixed label formats", FileError(other_file, cause))


def has_sidecar_labels(filesystem: TrackedFilesystem, directory: str, names: list[str]) -> bool:
    """Return whether one of the first images in `names`, the files of `directory`, has a label file beside it."""
    stems = set(map(split_names.get_stem, filter(split_names.is_image_file, names)))
    candidates = split_names.filter_by_suffix(names, _PER_IMAGE_SUFFIXES) if stems else []
    sidecars = [name for name in candidates if split_names.get_stem(name) in stems][:_SAMPLE_SIZE]
    return any(_has_objects(filesystem.sniff_file(os.path.join(directory, name))) for name in sidecars)


def _has_objects(sample: bytes) -> bool:
    return bool(YOLO_ROW.search(sample) or identify_format(sample))


def report_unread_annotations(
    scanner: DatasetScanner, image_paths: list[str], split: str | None, root: str | None, *, strict: bool = True
) -> None:
    """Report a file that looks like annotations of `image_paths`, which belong to `split`.

    Raises:
        DatasetError: With `strict`, if the file is in a known format and under `root`, the directory that was opened.
    """
    sample_paths = image_paths[:: len(image_paths) // _SAMPLE_SIZE + 1]
    stems = {split_names.get_stem(os.path.basename(path)) for path in sample_paths}
    image_names = [os.fsencode(os.path.basename(path)) for path in sample_paths]
    image_directories = {os.path.dirname(path) for path in image_paths}

    @cache
    def get_image_ids() -> set[str]:
        """Return the names and stems by which a table of annotations may refer to the images."""
        names = [path.rpartition(os.sep)[2] for path in image_paths]
        return {*names, *(stem for stem in map(split_names.get_stem, names) if len(stem) >= _MIN_ID_LENGTH)}

    findings = []
    for directory in dict.fromkeys(_iter_nearby_directories(scanner, os.path.dirname(image_paths[0]), root)):
        files = scanner.list_directory(directory).files
        has_annotation_name = bool(_ANNOTATION_NAME.search(os.path.basename(directory)))
        if has_annotation_name and directory not in image_directories:
            masks = [
                name for name in split_names.filter_by_suffix(files, ".png") if name[:-4].removesuffix("_mask") in stems
            ]
            fix = "put masks in `masks` or `SegmentationClass`, with the stems of their images"
            findings += [(os.path.join(directory, name), f"looks like a mask; {fix}") for name in masks[:1]]
        names = [name for name in split_names.filter_by_suffix(files, _SUFFIXES) if name != "placements.json"]
        sidecars = [
            name
            for name in names
            if (stem := split_names.get_stem(name)) in stems or split_names.get_stem(stem) in stems
        ]
        # In an unrelated directory outside `root`, only the files that have an image's stem are opened.
        prefix = os.path.join(directory, "")
        is_under_root = root and prefix.startswith(os.path.join(root, ""))
        if not (is_under_root or has_annotation_name or image_paths[0].startswith(prefix)):
            names = []
        for name in dict.fromkeys([*sidecars, *names[:_SAMPLE_SIZE], *names[-_SAMPLE_SIZE:]]):
            if split and split_names.infer_split(os.path.join(os.path.basename(directory), name)) not in (None, split):
                continue
            sample = scanner.sniff_file(file := os.path.join(directory, name))
            names_an_image = (
                name in sidecars
                or any(image_name in sample for image_name in image_names)
                or not get_image_ids().isdisjoint(re.findall(r"[\w.-]+", sample.decode(errors="replace")))
            )
            # A test split often has no labels, so only a file that names one of its images counts.
            is_related = names_an_image or (split != "test" and (has_annotation_name or _ANNOTATION_NAME.search(name)))
            is_in_labels = root and prefix.startswith(os.path.join(root, "labels", ""))
            is_misplaced = is_in_labels and split != "test" and name in sidecars and YOLO_ROW.search(sample)
            if is_related and (cause := _MISPLACED_YOLO if is_misplaced else identify_format(sample)):
                if strict and is_under_root:
                    raise FileError(file, f"was not read, and {cause}")
                findings.append((file, cause))
            elif is_related and not sample and name.endswith((".json", ".csv", ".xml")) and name not in sidecars:
                findings.append((file, "is empty or unreadable; export the annotations again"))
            elif strict and names_an_image and _CLASS_TABLE_NAME.search(name) and not has_numeric_rows(sample):
                findings.append((file, "may hold image classes; if so, put each class in its own subdirectory"))
            elif (names_an_image or (is_related and is_under_root)) and (
                has_numeric_rows(sample) or name.endswith(".mat")
            ):
                findings.append((file, f"may hold labels in an unsupported format; if so, {_EXPORT}"))
    for file, cause in findings[:1]:
        scanner.report_problem("unknown labels", file, cause, "The images were opened without labels.")


def _iter_nearby_directories(filesystem: TrackedFilesystem, image_directory: str, root: str | None) -> Iterator[str]:
    """Yield `image_directory` and its ancestors within the dataset, each with two levels of subdirectories."""
    directory = image_directory
    while True:
        yield directory
        names = filesystem.list_directory(directory).directories
        for name in sorted(names, key=lambda name: not _ANNOTATION_NAME.search(name))[:_SAMPLE_SIZE]:
            yield (child := os.path.join(directory, name))
            yield from (os.path.join(child, other) for other in filesystem.list_directory(child).directories[:5])
        is_under_root = root and directory != root and directory.startswith(os.path.join(root, ""))
        if not is_under_root and not split_names.is_image_directory(os.path.basename(directory)):
            return
        directory = os.path.dirname(directory)
