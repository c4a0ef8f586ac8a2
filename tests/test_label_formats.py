"""The readers of YOLO, LabelMe and PNG mask labels, and the detection of other formats."""

import base64
import io
import json

import numpy as np
import pytest
from label_files import write_text
from PIL import ExifTags, Image

from adapt.data.labels.report import LabelReport
from adapt.data.labels.source import AnnotationSource
from adapt.errors import InputError

HEIGHT, WIDTH = 40, 60
SQUARE_LINE = "1 0.1 0.25 0.5 0.25 0.5 0.75 0.1 0.75"  # 24 x 20 pixels
SQUARE = ("dog", 1, [6, 10, 24, 20], 480)


def write_photo(path, is_rotated=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6 if is_rotated else 1
    Image.new("RGB", (HEIGHT, WIDTH) if is_rotated else (WIDTH, HEIGHT)).save(path, exif=exif)


@pytest.fixture
def read_segments(tmp_path):
    """A function that returns (name, isthing, bbox, area) of the segments, by image name."""

    def read_source(path, image_directory=None, stuff_names=(), **kwargs):
        converted_path = tmp_path / "converted" / "labels.json"
        source = AnnotationSource(path, image_directory, stuff_names)
        dataset = source.read_dataset(converted_path, **kwargs)
        labels = {c["id"]: (c["name"], c["isthing"]) for c in dataset.categories}
        annotations = json.loads(converted_path.read_text())["annotations"]
        return {
            name: sorted(
                (*labels[s["category_id"]], s["bbox"], s["area"]) for s in a["segments_info"]
            )
            for name, a in zip(dataset.image_names.tolist(), annotations, strict=True)
        }

    return read_source


@pytest.mark.parametrize(
    "description",
    [
        "names: [cat, dog]\ntrain: train/images\nval: valid/images",
        "names: {0: cat, 1: dog}\nnc: 2\ntrain: ../train/images\nval: ../valid/images",
        "names: [cat, dog]\npath: /elsewhere/pets\ntrain: [train\\images]\nval: val.txt",
    ],
)
def test_yolo_splits(description, read_segments, tmp_path):
    write_text(path := tmp_path / "data.yaml", description)
    write_text(tmp_path / "val.txt", "./valid/images/b.jpg\r\n./valid/images/empty.jpg\r\n")
    for name in ("train/images/a.1.jpg", "valid/images/b.jpg", "valid/images/empty.jpg"):
        write_photo(tmp_path / name, is_rotated=name.endswith("b.jpg"))
    write_text(tmp_path / "train/labels/a.1.txt", SQUARE_LINE)
    write_text(tmp_path / "valid/labels/b.txt", SQUARE_LINE)
    assert read_segments(path) == {"a.1.jpg": [SQUARE]}
    assert read_segments(path, is_validation=True) == {"b.jpg": [SQUARE], "empty.jpg": []}


@pytest.fixture
def yolo_path(tmp_path):
    write_text(tmp_path / "data.yaml", "names: [cat, dog]\ntrain: images")
    write_photo(tmp_path / "images" / "a.jpg")
    return tmp_path / "data.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yolo_text_variants(encoding, yolo_path, read_segments, tmp_path):
    text = "\r\n1.0\t1e-1 .25 0.5 0.25 0.5 0.75 0.1 0.75 \r\n0 0.5 0.5 0.2 0.2\r\n"
    write_text(tmp_path / "labels" / "a.txt", text, encoding)
    report = LabelReport(yolo_path)
    assert read_segments(yolo_path, report=report) == {"a.jpg": [SQUARE]}
    assert report.format_notes() == [
        "cat: annotations without a polygon or mask, skipped: 1 (annotation a.txt:3)"
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,0.1,0.2,0.5,0.2,0.5,0.7", r"a\.txt, line 1 is not a list of numbers"),
        ("1 0.1 0.2 nan 0.2 0.5 0.7", r"a\.txt, line 1 has the coordinate nan"),
        ("1 0.1 0.2 -1 0.2 0.5 0.7", r"a\.txt, line 1 has the coordinate -1"),
        pytest.param(f"{SQUARE_LINE}\n" * 10_001, r"a\.txt exceeds the limit", id="limit"),
        ("1 6 10 30 10 30 30", r"a\.txt, line 1 has the coordinate 6"),
        (SQUARE_LINE + " 0.9", r"a\.txt, line 1 must be a class index"),
        (SQUARE_LINE.replace("1", "2", 1), r"a\.txt:1 has an unlisted image or category"),
        ("1 0.5 0.5 0.2 0.2", "bounding boxes alone"),
        ("", "has no labels"),
    ],
)
def test_invalid_yolo_line_is_named(line, message, yolo_path, read_segments, tmp_path):
    write_text(tmp_path / "labels" / "a.txt", line)
    with pytest.raises(InputError, match=message):
        read_segments(yolo_path)


def test_labelme_shapes_and_groups(read_segments, tmp_path):
    Image.new("1", (3, 2), 1).save(buffer := io.BytesIO(), "PNG")
    shapes = [
        {"label": "dog", "points": [[30, 30], [6, 10]], "shape_type": "rectangle"},
        {"label": "cat", "points": [[0, 0], [4, 0], [4, 4], [0, 4]], "group_id": 0},
        {"label": "cat", "points": [[10, 0], [12, 1]], "shape_type": "mask", "group_id": 0},
        {"label": "ball", "points": [[45, 20], [45, 30]], "shape_type": "circle"},
        {"label": "ball", "points": [[1, 35], [9, 35], [9, 39]], "shape_type": "linestrip"},
    ]
    shapes[2]["mask"] = base64.b64encode(buffer.getvalue()).decode()
    contents = {"shapes": shapes, "imagePath": "C:\\photos\\a.jpg"}
    contents |= {"imageHeight": HEIGHT, "imageWidth": WIDTH, "imageData": None}
    write_text(tmp_path / "labels" / "day1" / "a.json", json.dumps(contents), "utf-8-sig")
    write_photo(tmp_path / "labels" / "day1" / "a.jpg")
    write_photo(tmp_path / "labels" / "day2" / "a.jpg")
    ball, cat, dog = read_segments(tmp_path / "labels")["day1/a.jpg"]
    assert (cat, dog) == (("cat", 1, [0, 0, 13, 4], 16 + 6), SQUARE)
    assert ball[2:] == ([35, 10, 20, 20], pytest.approx(np.pi * 100, rel=0.02))


@pytest.mark.parametrize(
    ("names", "values", "expected"),
    [
        ("background\nroad\ncar", [1, 0, 1, 255], [("road", 0, 8)]),
        ("road\r\ncar\r\n", [0, 1, 0, 1], [("car", 0, 8), ("road", 0, 8)]),
        ("void\nroad\ncar", [1, 2000, 2001, 2000], [("car", 1, 8), ("car", 1, 4), ("road", 0, 4)]),
        ("background\ncell", [255, 255, 0, 255], [("cell", 1, 8), ("cell", 1, 4)]),
        ("1: road\n2: car", [0, 1, 1, 2], [("car", 0, 4), ("road", 0, 8)]),
        ("pet\nbackground", [0, 1, 1, 1], [("pet", 0, 4)]),
        ("person", [1, 2, 255, 0], [("person", 1, 4), ("person", 1, 4)]),
        ("person", [1, 2, 0, 1], [("person", 1, 8), ("person", 1, 4)]),
    ],
)
def test_png_masks(names, values, expected, read_segments, tmp_path):
    for directory in ("masks", "images"):
        (tmp_path / directory).mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "images" / "a.jpg")
    mask = np.array([values] * 4, np.uint16 if max(values) > 255 else np.uint8)
    Image.fromarray(mask).save(tmp_path / "masks" / "a_mask.png")
    write_text(tmp_path / "classes.txt", names)
    segments = read_segments(tmp_path / "masks", tmp_path / "images")["a.jpg"]
    assert [(name, isthing, area) for name, isthing, _, area in segments] == expected


def test_png_value_without_a_name_is_rejected(read_segments, tmp_path):
    write_photo(tmp_path / "images" / "a.jpg")
    write_text(tmp_path / "masks" / "classes.txt", "road\ncar")
    Image.new("L", (WIDTH, HEIGHT), 2).save(tmp_path / "masks" / "a.png")
    with pytest.raises(InputError, match=r"a\.png has the value 2, .* add the line `background`"):
        read_segments(tmp_path / "masks", tmp_path / "images")


@pytest.mark.parametrize(
    ("name", "text", "is_directory", "message"),
    [
        ("a.xml", "<annotation/>", False, "is XML, which is read only as a directory"),
        ("a.xml", "<annotations/>", True, "contains XML, which is read only"),
        ("a.json", '[{"data": {}}]', False, "as Label Studio exports"),
        ("a.json", '{"shapes": []}', False, "a single LabelMe file; pass its directory"),
        ("a.png", "", True, "no list of class names"),
        ("pets.yml", "names: [a]", True, r"is a YOLO data set; pass .*pets\.yml"),
        ("a.png", "", False, "is a single image"),
        ("a.tif", "", True, r"no labels \(file types: \.tif\)"),
        ("a.json", '{"objects": []}', True, "Cityscapes or Supervisely JSON"),
        ("a.json", '{"annotations": [{}]}', True, r"contains a COCO file; pass .*a\.json"),
    ],
)
def test_unsupported_format_is_named(name, text, is_directory, message, read_segments, tmp_path):
    write_text(path := tmp_path / "labels" / name, text)
    with pytest.raises(InputError, match=message):
        read_segments(path.parent if is_directory else path)


@pytest.mark.parametrize(
    ("description", "note_count"),
    [
        ('train: "C:/Users/me/data/train/images"', 1),
        ("path: C:\\data\\train\ntrain: images", 0),
        ("train: train.txt", 0),
    ],
)
def test_yolo_paths_of_another_machine(description, note_count, read_segments, tmp_path):
    write_text(path := tmp_path / "data.yaml", f"names: {{1: dog}}\n{description}")
    write_text(tmp_path / "train.txt", "data/train/images/a.JPG")  # as CVAT exports it
    write_photo(tmp_path / "train/images/a.JPG")
    write_text(tmp_path / "train/images/._a.JPG", "AppleDouble")
    write_text(tmp_path / "train/labels/a.TXT", SQUARE_LINE.replace(".", ","))
    assert read_segments(path, report=(report := LabelReport(path))) == {"a.JPG": [SQUARE]}
    assert len(report.format_notes()) == note_count


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("nc: 2\nnames: [cat dog]\ntrain: images", "has `nc: 2`, but 1 `names`"),
        ("names: [cat]\ntrain: /data/valid/images", "`train: /data/valid/images`, which does not"),
        ("names: [cat]\ntrain: train.txt", r"train\.txt lists .*b\.jpg, which is not a file"),
    ],
)
def test_invalid_yolo_description_is_named(description, message, yolo_path, read_segments):
    write_text(yolo_path, description)
    write_text(yolo_path.with_name("train.txt"), "images/a.jpg\nimages/b.jpg")
    with pytest.raises(InputError, match=message):
        read_segments(yolo_path)


def test_yolo_val_split_is_missing(yolo_path, read_segments, caplog):
    write_text(yolo_path, "names: [cat, dog]\ntrain: images\nval: ../valid/images")
    assert not AnnotationSource(yolo_path).has_val_split()
    assert "does not exist, skipped" in caplog.text
    with pytest.raises(InputError, match=r"`val: \.\./valid/images`, which does not exist"):
        read_segments(yolo_path, is_validation=True)


def test_yolo_reports_unused_image_directory(yolo_path, read_segments, tmp_path):
    write_text(tmp_path / "labels" / "a.txt", SQUARE_LINE)
    read_segments(yolo_path, tmp_path / "other", report=(report := LabelReport(yolo_path)))
    assert "--images values, ignored" in report.format_notes()[0]


def test_check_validates_yolo_val_split(yolo_path, run_cli, tmp_path):
    write_text(yolo_path, "names: [cat, dog]\ntrain: images\nval: valid/images")
    write_photo(tmp_path / "valid/images/b.jpg")
    for name in ("labels/a.txt", "valid/labels/b.txt"):
        write_text(tmp_path / name, SQUARE_LINE)
    stdout = run_cli("check", yolo_path)
    assert "data.yaml (val)" in stdout
    assert "No errors" in stdout


def write_labelme_file(path, *shapes, **fields):
    """Write `SQUARE` as X-AnyLabeling saves a rectangle, followed by `shapes`."""
    square = {"label": "dog", "points": [[6, 10], [30, 10], [30, 30], [6, 30]], "score": None}
    square |= {"shape_type": "rectangle", "difficult": False, "attributes": {}, "kie_linking": []}
    write_text(path, json.dumps({"shapes": [square, *shapes], "imagePath": "a.jpg"} | fields))


@pytest.mark.parametrize(
    ("stated_path", "image_path"),
    [
        ("..\\images\\a.jpg", "images/a.jpg"),
        ("before_renaming.jpg", "labels/a.jpg"),
        ("a.json", "labels/a.jpg"),
        (None, "labels/a.jpg"),
    ],
)
def test_labelme_image_is_found(stated_path, image_path, read_segments, tmp_path):
    incomplete_shape = {"label": "dog", "points": None}
    cuboid = {"label": "dog", "points": [[40, 0], [50, 0], [50, 9]] * 2, "shape_type": "cuboid"}
    write_labelme_file(tmp_path / "labels/a.JSON", incomplete_shape, cuboid, imagePath=stated_path)
    write_text(tmp_path / "labels" / "._a.json", "AppleDouble")
    write_text(tmp_path / "labels" / "0_settings.json", "[1]")
    write_photo(tmp_path / image_path)
    assert read_segments(tmp_path / "labels") == {image_path.removeprefix("labels/"): [SQUARE]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"imagePath": "b.jpg", "imageData": "AAAA"}, r"b\.json .*imageData is not read"),
        ({"shapes": [{"label": " ", "points": []}]}, r"b\.json: shape 0 has the invalid label"),
        ({"shapes": [{"label": "a", "points": [], "shape_type": "x"}]}, "the unknown type 'x'"),
        ({"shapes": [{"label": "a", "points": [[None, 1]]}]}, r"b\.json .*shapes\[0\]\.points"),
        ({"shapes": [{"label": "a", "points": []}] * 10_001}, r"b\.json exceeds the limit"),
    ],
)
def test_invalid_labelme_file_is_named(fields, message, read_segments, tmp_path):
    write_photo(tmp_path / "labels" / "a.jpg")
    write_labelme_file(tmp_path / "labels" / "b.json", **fields)
    with pytest.raises(InputError, match=message):
        read_segments(tmp_path / "labels")


def test_labelme_reserved_labels(tmp_path):
    write_photo(tmp_path / "labels" / "a.jpg")
    write_labelme_file(
        tmp_path / "labels" / "a.json",
        {"label": "_background_", "points": [[10, 12], [14, 16]], "shape_type": "rectangle"},
        {"label": "__ignore__", "points": [[40, 0], [45, 2]], "shape_type": "rectangle"},
    )
    dataset = AnnotationSource(tmp_path / "labels").read_dataset(tmp_path / "converted.json")
    assert [category["name"] for category in dataset.categories] == ["dog"]
    assert dataset.all_segments.areas.tolist() == [480 - 16]
    assert np.count_nonzero(dataset.read_id_map(0) == 0) == 10


def write_mask(path, values):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.repeat([values] * HEIGHT, WIDTH // len(values), 1).astype(np.uint8)).save(
        path
    )


def test_voc_instance_masks_take_classes_from_class_masks(read_segments, tmp_path):
    write_photo(tmp_path / "JPEGImages" / "a.jpg")
    write_text(tmp_path / "class_names.txt", "_background_\ncat\ndog\nbird")
    write_mask(tmp_path / "SegmentationClass" / "a.png", [2, 2, 255, 0])
    write_mask(tmp_path / "SegmentationObject" / "a.png", [1, 2, 255, 0])
    assert read_segments(tmp_path / "SegmentationObject", tmp_path / "JPEGImages") == {
        "a.jpg": [("dog", 1, [0, 0, 15, 40], 600), ("dog", 1, [15, 0, 15, 40], 600)]
    }


@pytest.mark.parametrize(
    ("image_directory", "message"),
    [("images", r"a\.png has intermediate values"), ("masks", "cannot hold both")],
)
def test_ambiguous_masks_are_rejected(image_directory, message, read_segments, tmp_path):
    write_photo(tmp_path / "images" / "a.jpg")
    write_text(tmp_path / "classes.txt", "crack")
    write_text(tmp_path / "masks" / "info.json", "{}")
    write_mask(tmp_path / "masks" / "a.png", [0, 127, 254, 255])
    with pytest.raises(InputError, match=message):
        read_segments(tmp_path / "masks", tmp_path / image_directory)


def test_check_and_learn_accept_yolo(yolo_path, trained_run, run_cli, tmp_path):
    write_text(tmp_path / "labels" / "a.txt", SQUARE_LINE)
    assert "No errors" in run_cli("check", yolo_path)
    checkpoint_path = trained_run.get_final_checkpoint_path(0)
    stdout = run_cli(
        "learn",
        checkpoint_path,
        "--data",
        yolo_path,
        "--out",
        tmp_path / "run",
        "SOLVER.MAX_ITER",
        1,
    )
    assert "step1/model_final.pth" in stdout
