"""Pascal VOC: one XML file for each image, and a list of the images in each split."""

import os
import re
from collections.abc import Iterable
from math import isnan
from typing import cast

lazy from lxml import etree

from oblong.datasets import split_names
from oblong.datasets.box_rotation import compute_rotated_corners
from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.formats import voc_masks
from oblong.datasets.formats.base import DatasetFormat, DatasetSplits, DiscoveryContext, SplitReader
from oblong.datasets.formats.class_names import read_class_names
from oblong.datasets.formats.named_objects import NamedObject
from oblong.datasets.formats.per_image import ImageAnnotation, PerImageReader, find_annotation_directory
from oblong.datasets.formats.yolo.label_parser import has_numeric_rows
from oblong.datasets.scanner import DatasetScanner
from oblong.datasets.size_mismatch import parse_number
from oblong.errors import FileError
from oblong.io import limits
from oblong.io.semantic_masks import parse_labelmap

type Element = etree._Element

_SIGNATURE = re.compile(rb"(?i)<annotation(?!s)")
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


class VocFormat(DatasetFormat):
    def list_splits(self, context: DiscoveryContext, path: str) -> DatasetSplits | None:
        filesystem = context.filesystem
        list_files = _find_image_sets(filesystem, path) or split_names.find_split_lists(filesystem, path)
        readers = {
            split: reader
            for split, file in list_files.items()
            if (reader := self._create_reader(filesystem, path, path, file, split, context.get_image_root(split)))
        }
        return DatasetSplits.from_readers(path, readers) if readers else None

    def find_annotations(self, filesystem: TrackedFilesystem, directory: str) -> list[str]:
        directories = find_annotation_directory(filesystem, directory, VocReader.suffix, _SIGNATURE)
        if directories == [directory]:
            # With both beside the images, the YOLO files are the labels and the XML files are their source.
            files = filesystem.list_directory(directory).files
            text_files, xml_files = (split_names.filter_by_suffix(files, suffix) for suffix in (".txt", ".xml"))
            samples = (filesystem.sniff_file(os.path.join(directory, name)) for name in text_files[:20])
            return [] if len(text_files) >= len(xml_files) > 2 and any(map(has_numeric_rows, samples)) else directories
        mask_directory = voc_masks.find_mask_directory(filesystem, directory)
        return directories or ([mask_directory] if mask_directory else [])

    def detect(
        self, filesystem: TrackedFilesystem, path: str, split: str | None, image_root: str | None
    ) -> SplitReader | None:
        root, list_file = path, None
        if path.lower().endswith(".txt"):
            if "imagesets" in "".join(path.split(os.sep)[-3:]).lower():
                root, list_file = os.sep.join(path.split(os.sep)[:-3]), path
            elif not filesystem.find_path(os.path.dirname(path), "labels"):  # With `labels`, it is a YOLO list.
                root, list_file = os.path.dirname(path), path
        return self._create_reader(filesystem, path, root, list_file, split, image_root)

    def _create_reader(
        self,
        filesystem: TrackedFilesystem,
        source: str,
        root: str,
        list_file: str | None,
        split: str | None,
        image_root: str | None,
    ) -> SplitReader | None:
        if not (directories := self.find_annotations(filesystem, root)):
            return None
        if directories[0] != voc_masks.find_mask_directory(filesystem, root):
            return VocReader(source, directories[0], list_file, split, image_root)
        # The search for images must not start among the masks, which have the same stems.
        image_roots = [image_root] if image_root else split_names.find_image_directories(filesystem, root)
        return VocMaskReader(source, directories[0], list_file, split, image_roots[0] if image_roots else root)


def _find_image_sets(filesystem: TrackedFilesystem, root: str) -> dict[str, str]:
    """Return the list file of each split. Per-class lists, such as `cat_train.txt`, are not splits."""
    for relative_path in "ImageSets/Main", "ImageSets/Segmentation", "ImageSets":
        if directory := filesystem.find_path(root, relative_path):
            names = split_names.filter_by_suffix(filesystem.list_directory(directory).files, ".txt")
            stems = {split_names.get_stem(name): name for name in names}
            if list_files := {
                split_names.normalize_split(stem): os.path.join(directory, name)
                for stem, name in stems.items()
                if "_" not in stem or (stem.partition("_")[2] not in stems and stem.rpartition("_")[2] not in stems)
            }:
                return list_files
    return {}


class VocReader(PerImageReader):
    suffix = ".xml"

    def add_classes(self, builder: DatasetBuilder, annotations: list[ImageAnnotation]) -> None:
        scanner = builder.scanner
        if mask_directory := voc_masks.find_mask_directory(scanner, os.path.dirname(self.directory)):
            voc_masks.add_masks(builder, mask_directory)
        names_file = self.find_names_file(scanner, ("labelmap.txt",))
        if names_file and names_file.lower().endswith("labelmap.txt"):  # CVAT lists the classes in mask order.
            builder.names = [name for name, _ in parse_labelmap(scanner.read_text(names_file, limits.MAX_CONFIG_BYTES))]
        elif names_file:
            names = read_class_names(scanner, names_file)
            builder.names = voc_masks.prepend_background(names) if mask_directory else names
        elif mask_directory:
            voc_masks.infer_mask_classes(builder, annotations, is_training=self.split not in ("val", "test"))

    def parse_file(self, file_bytes: bytes, file: str) -> ImageAnnotation:
        parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
        try:
            root = etree.fromstring(file_bytes.lstrip(), parser)
        except etree.XMLSyntaxError as error:
            raise FileError(file, f"is not valid XML: {error.msg}", error.lineno or None) from None
        if _get_tag(root) != "annotation":
            raise FileError(file, f"is not a Pascal VOC file: its root is <{_get_tag(root)}>, not <annotation>")
        children = _get_children(root)
        size = _get_children(children.get("size", ()))
        declared_size = _get_number(size.get("height")), _get_number(size.get("width"))
        annotation = ImageAnnotation(file, _get_text(children.get("filename")), declared_size)
        for element in root:
            if _get_tag(element) == "object":
                try:
                    annotation.objects.append(_parse_object(element))
                except ValueError as error:
                    annotation.object_errors.append(FileError(file, str(error), cast(int, element.sourceline)))
        return annotation


class VocMaskReader(VocReader):
    """Reads a dataset that has masks and no XML files. `directory` is the directory of the masks."""

    suffix = ".png"

    def read_file(self, scanner: DatasetScanner, file: str | None) -> ImageAnnotation:
        return ImageAnnotation(file)


def _parse_object(element: Element) -> NamedObject:
    children = _get_children(element)
    box = _get_children(children.get("bndbox", ()))
    corners = [_get_number(box.get(tag)) for tag in _CORNER_TAGS]
    if missing_tags := [tag for tag, value in zip(_CORNER_TAGS, corners, strict=True) if isnan(value)]:
        raise ValueError(f"the object's <bndbox> has no number for {missing_tags[0]}")
    if not (name := _get_text(children.get("name"))):
        raise ValueError("the object has no <name> in plain text")
    # The devkit neither trains on nor scores a difficult object, which is how a crowd is treated.
    is_difficult = _get_text(children.get("difficult")).lower() in ("1", "1.0", "true")
    polygons = []
    for attribute in map(_get_children, children.get("attributes", ())):
        if (
            _get_text(attribute.get("name")) == "rotation"
            and (degrees := _get_number(attribute.get("value"))) % 360 > 0
        ):
            polygons = [compute_rotated_corners(corners, degrees).ravel().tolist()]
    return NamedObject(cast(int, element.sourceline), name, corners, polygons, is_difficult)


def _get_tag(element: Element) -> str:
    return str(element.tag).rpartition("}")[2].lower()


def _get_children(element: Iterable[Element]) -> dict[str, Element]:
    return {_get_tag(child): child for child in element}


def _get_text(element: Element | None) -> str:
    """Return the stripped text. It is empty for an element with an entity, since entities are not expanded."""
    return "" if element is None or len(element) else (element.text or "").strip()


def _get_number(element: Element | None) -> float:
    return parse_number(_get_text(element).replace(",", "."))
