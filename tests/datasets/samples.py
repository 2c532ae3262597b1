"""One small dataset, written in each format: a 100 x 60 image with a cat and a dog, and a 60 x 100 one with a dog."""

import json
import zlib

import numpy as np
from PIL import Image

SIZES = {"wide": (60, 100), "tall": (100, 60)}
OBJECTS = {"wide": [("cat", [10, 9, 40, 30]), ("dog", [55, 24, 90, 51])], "tall": [("dog", [6, 15, 30, 45])]}
NAMES = ["cat", "dog"]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(directory):
    directory.mkdir(parents=True, exist_ok=True)
    for stem, size in SIZES.items():
        Image.new("RGB", size[::-1], (200, 30, 90)).save(directory / f"{stem}.jpg")


def write_yolo(root, image_directory="images/train", label_directory="labels/train"):
    write_images(root / image_directory)
    for stem, objects in OBJECTS.items():
        rows = ""
        for name, box in objects:
            x1, y1, x2, y2 = np.divide(box, SIZES[stem][::-1] * 2)
            rows += f"{NAMES.index(name)} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"
        write_file(root / label_directory / f"{stem}.txt", rows)
    return write_file(root / "data.yaml", f"train: {image_directory}\nnames: [cat, dog]\n")


def write_darknet(root):
    write_yolo(root, "obj_train_data", "obj_train_data").unlink()
    write_file(root / "obj.names", "cat\ndog\n")
    write_file(root / "train.txt", "".join(f"data/obj_train_data/{stem}.jpg\n" for stem in SIZES))
    return write_file(root / "obj.data", "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\n")


def write_coco(root, split="train", names=NAMES, modify=lambda document: None):
    write_images(root / f"{split}2017")
    document = {"images": [], "annotations": [], "categories": [{"id": i + 5, "name": n} for i, n in enumerate(names)]}
    for index, (stem, (height, width)) in enumerate(SIZES.items()):
        document["images"].append({"id": index, "file_name": f"{stem}.jpg", "height": height, "width": width})
        for name, (x1, y1, x2, y2) in OBJECTS[stem]:
            ids = {"id": len(document["annotations"]) + 1, "image_id": index, "category_id": names.index(name) + 5}
            document["annotations"].append(ids | {"bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": 0})
    modify(document)
    return write_file(root / f"annotations/custom_{split}.json", json.dumps(document))


def write_coco_with_shapes(root):
    """The cat has two parts and keypoints, the first dog a mask, and the second is a crowd."""

    def modify(document):
        cat, dog, crowd = document["annotations"]
        cat["segmentation"] = [[10, 9, 20, 9, 20, 30], [30, 9, 40, 9, 40, 30, 30, 30]]
        cat["keypoints"] = [12, 10, 2, 38.5, 28, 1, 0, 0, 0]
        dog["segmentation"] = {"size": [60, 100], "counts": [55 * 60 + 24, *[27, 33] * 34, 27, 9 + 600]}
        crowd |= {"iscrowd": 1, "segmentation": {"size": [100, 60], "counts": [615, *[30, 70] * 23, 30, 55 + 3000]}}
        document["categories"][0]["keypoints"] = ["left_eye", "right_eye", "nose"]

    return write_coco(root, modify=modify)


def write_voc_xml(path, image_name, size, objects):
    """Each of `objects` is a name, a box and optionally more XML."""
    text = f"<annotation><filename>{image_name}</filename>"
    text += "<size><width>{1}</width><height>{0}</height></size>\n".format(*size)
    for name, box, *extra in objects:
        corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
        text += f"<object><name>{name}</name>{''.join(extra)}<bndbox>{corners}</bndbox></object>\n"
    write_file(path, text + "</annotation>")


def write_voc_sample(image_path, objects, label_directory=None):
    """Write a 100 x 60 image whose color depends on its path, and its XML file."""
    Image.new("RGB", (100, 60), zlib.crc32(bytes(image_path)) & 0xFFFFFF).save(write_file(image_path, ""))
    write_voc_xml(
        (label_directory or image_path.parent) / f"{image_path.stem}.xml", image_path.name, (60, 100), objects
    )


def write_voc_files(image_directory, label_directory):
    write_images(image_directory)
    for stem, size in SIZES.items():
        write_voc_xml(label_directory / f"{stem}.xml", f"{stem}.jpg", size, OBJECTS[stem])


def write_voc(root):
    write_voc_files(root / "JPEGImages", root / "Annotations")
    write_file(root / "ImageSets/Main/train.txt", "wide\ntall\n")
    return root


def write_labelme(image_directory, label_directory):
    write_images(image_directory)
    for stem, (height, width) in SIZES.items():
        shapes = [
            {"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"} for name, box in OBJECTS[stem]
        ]
        document = {"shapes": shapes, "imagePath": f"{stem}.jpg", "imageHeight": height, "imageWidth": width}
        write_file(label_directory / f"{stem}.json", json.dumps(document))
    return label_directory


def write_csv(image_directory, path):
    write_images(image_directory)
    rows = [[f"{stem}.jpg", *SIZES[stem][::-1], name, *box] for stem in SIZES for name, box in OBJECTS[stem]]
    lines = ["filename,width,height,class,xmin,ymin,xmax,ymax", *(",".join(map(str, row)) for row in rows)]
    return write_file(path, "\n".join(lines) + "\n")


def get_objects(dataset):
    """Return the objects of `dataset` in the form of `OBJECTS`."""
    return {
        path.stem: [
            (dataset.names[class_id], box)
            for class_id, box in zip(objects.classes, objects.boxes.round(2).tolist(), strict=True)
        ]
        for path, objects in zip(dataset.paths, dataset.labels, strict=True)
    }
