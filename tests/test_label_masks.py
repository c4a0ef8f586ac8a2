"""The meaning of pixel values and directory layouts in PNG masks."""

import io

import cv2
import numpy as np
import pytest
from label_files import HEIGHT, WIDTH, read_labels, read_segments, write_random_image, write_text
from PIL import Image

from adapt.data.formats.mask_pixels import has_soft_edges
from adapt.data.labels.source import AnnotationSource
from adapt.errors import InputError

RED, BLUE, WHITE = (200, 40, 40), (40, 40, 200), (255, 255, 255)
LABEL_MAP = "# label:color\nbackground:0,0,0::\ncrate:200,40,40::\nlid:40,40,200::"


def make_mask(*values, dtype=np.uint8):
    """Return a mask with a separate 10 x 10 square of each of `values`."""
    mask = np.zeros((HEIGHT, WIDTH, *np.shape(values[0])), dtype)
    for index, value in enumerate(values):
        mask[5:15, 1 + 12 * index : 11 + 12 * index] = value
    return mask


def save_mask(path, mask):
    path.parent.mkdir(parents=True, exist_ok=True)
    (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(path)


def write_masks(root, names, *masks, file_name="classes.txt"):
    write_text(root / file_name, names)
    for index, mask in enumerate(masks):
        write_random_image(root / "images" / f"{index}.jpg")
        save_mask(root / "masks" / f"{index}.png", mask)
    return AnnotationSource(root / "masks", root / "images")


def draw_disc(value=255, line_type=cv2.LINE_8):
    return cv2.circle(np.zeros((HEIGHT, WIDTH), np.uint8), (30, 24), 12, value, -1, line_type)


def compress_as_jpeg(mask):
    Image.fromarray(mask).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return np.array(Image.open(buffer))


@pytest.mark.parametrize(
    "mask",
    [
        draw_disc(line_type=cv2.LINE_AA),
        cv2.GaussianBlur(draw_disc(), (0, 0), 5),
        cv2.resize(draw_disc(5)[::2, ::2], (WIDTH, HEIGHT)),
        compress_as_jpeg(draw_disc()),
        np.dstack([draw_disc(line_type=cv2.LINE_AA), draw_disc(0), draw_disc(0)]),
        np.dstack([draw_disc(), draw_disc(line_type=cv2.LINE_AA)]),
    ],
    ids=["line", "blur", "resized ids", "jpeg", "red", "alpha"],
)
def test_soft_edges_are_rejected(mask, tmp_path):
    source = write_masks(tmp_path, "background\ncrate", make_mask(255), mask)
    with pytest.raises(InputError, match=r"1\.png has intermediate values .* anti-aliasing"):
        read_labels(source)


def test_touching_thin_and_outlined_instances_are_not_soft_edges():
    touching = np.pad(np.kron(np.arange(1, 13).reshape(3, 4) * 20, np.ones((6, 6), int)), 2)
    thin = np.zeros((40, 40), int)
    thin[2:38:4, 2:38] = np.arange(9)[:, None] * 25 + 10
    outlined = cv2.circle(draw_disc(1), (30, 24), 12, 255)
    assert not any(has_soft_edges(mask.astype(np.int32)) for mask in (touching, thin, outlined))


@pytest.mark.parametrize("value", [1, 255])
def test_one_instance_mask_does_not_merge_the_regions_of_binary_masks(value, tmp_path):
    binary_mask = make_mask(value, value)
    source = write_masks(tmp_path, "crate", binary_mask, binary_mask, make_mask(7, 9, 9))
    assert [len(rows) for rows in read_segments(source).values()] == [2, 2, 2]


def test_single_id_among_instance_masks_is_one_object(tmp_path):
    source = write_masks(tmp_path, "crate", make_mask(1, 2), make_mask(1, 1))
    assert read_segments(source)["1.jpg"] == [("crate", "thing", 200)]


@pytest.mark.parametrize(
    ("names", "masks"),
    [("concrete\ncrack", [make_mask(255)]), ("background\ncrack", [make_mask(1), make_mask(255)])],
)
def test_255_as_class_or_ignored_is_ambiguous(names, masks, tmp_path):
    with pytest.raises(InputError, match="255, which may be the class 'crack' or ignored"):
        read_labels(write_masks(tmp_path, names, *masks))


def test_255_can_be_named(tmp_path):
    source = write_masks(tmp_path, "0: concrete\n255: crack", make_mask(255))
    assert read_segments(source) == {
        "0.jpg": [("concrete", "stuff", HEIGHT * WIDTH - 100), ("crack", "stuff", 100)]
    }


@pytest.mark.parametrize(("name", "value"), [("", 255), ("ignore", 2), ("Void", 2)])
def test_ignore_class_equals_255(name, value, tmp_path):
    source = write_masks(tmp_path, f"background\ncrate\n{name}", make_mask(1, 1, value))
    assert read_segments(source) == {"0.jpg": [("crate", "thing", 100)] * 2}
    assert np.array_equal(read_labels(source).read_id_map(0) == 0, make_mask(0, 0, 1))


def test_empty_mask_is_a_negative_and_other_files_and_names_are_counted(tmp_path, caplog):
    all_void = np.full((HEIGHT, WIDTH), 255, np.uint8)
    source = write_masks(tmp_path, "background\ncrate\nlid", make_mask(1), make_mask(0), all_void)
    write_random_image(tmp_path / "images" / "extra.jpg")
    assert read_labels(source).list_negative_indices().tolist() == [1]
    assert "image files without labels, skipped: 1 (extra.jpg)" in caplog.text
    assert "classes without labels: 1 (lid)" in caplog.text


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "1", "P"])
def test_black_and_white_mask_in_any_mode(mode, tmp_path):
    mask = Image.fromarray(make_mask(255, 255)).convert(mode)
    source = write_masks(tmp_path, "background\ncrate", mask)
    assert read_segments(source) == {"0.jpg": [("crate", "thing", 100)] * 2}


def test_inverted_binary_palette_is_ambiguous(tmp_path):
    (mask := Image.fromarray(1 - make_mask(1))).putpalette([*WHITE, 0, 0, 0])
    with pytest.raises(InputError, match="the white or the black pixels"):
        read_labels(write_masks(tmp_path, "crate", mask))


@pytest.mark.parametrize(
    "mask",
    [make_mask(RED, BLUE), Image.fromarray(make_mask(RED, BLUE)).quantize(3), make_mask(1, 2)],
    ids=["rgb", "palette", "indices"],
)
def test_cvat_label_map(mask, tmp_path):
    source = write_masks(tmp_path, LABEL_MAP, mask, file_name="labelmap.txt")
    assert read_segments(source) == {"0.jpg": [("crate", "stuff", 100), ("lid", "stuff", 100)]}


@pytest.mark.parametrize(
    ("file_name", "names", "message"),
    [
        ("labelmap.txt", LABEL_MAP, "the color 255,255,255, which has no name"),
        ("labelmap.txt", LABEL_MAP + "\ncup:40,40,200::", "'lid' and 'cup' the same color"),
        ("labelmap.txt", "crate:red::", "expected `name:R,G,B::`"),
        ("classes.txt", "background\ncrate\nlid", "color masks need a labelmap.txt"),
        ("classes.txt", "id,name\n0,crate\n1,lid", "but none in 'id,name'"),
        ("classes.txt", "1: crate\n1: lid", "names the value 1 both"),
        ("_classes.csv", "filename, cat, dog\na.jpg, 1, 0", "row 1 is not a pixel value"),
    ],
)
def test_unusable_class_list_is_named(file_name, names, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_labels(write_masks(tmp_path, names, make_mask(RED, WHITE), file_name=file_name))


@pytest.mark.parametrize("directory", ["", "SegmentationClass", "SegmentationObject"])
def test_voc_layout_has_things_from_any_directory(directory, tmp_path):
    root = tmp_path / "voc"
    write_text(root / "labelmap.txt", LABEL_MAP)
    for stem in ("a", "unlabelled"):
        write_random_image(root / "JPEGImages" / f"{stem}.jpg")
    save_mask(root / "SegmentationClass" / "a.png", make_mask(RED, RED, RED, BLUE))
    save_mask(root / "SegmentationObject" / "a.png", make_mask(RED, BLUE, BLUE))
    assert read_segments(AnnotationSource(root / directory)) == {
        "a.jpg": [("crate", "thing", 100), ("crate", "thing", 200), ("lid", "stuff", 100)]
    }


def test_roboflow_masks_lie_beside_their_images(tmp_path):
    directory = tmp_path / "export" / "train"
    write_text(directory / "_classes.csv", 'Pixel Value, Class\n0, background\n1, "a, b"\n2, lid')
    write_random_image(directory / "a_png.rf.01.png")
    save_mask(directory / "a_png.rf.01_mask.png", make_mask(1, 2))
    assert read_segments(AnnotationSource(directory)) == {
        "a_png.rf.01.png": [("a, b", "stuff", 100), ("lid", "stuff", 100)]
    }
    with pytest.raises(InputError, match=r"contains splits; pass .*train"):
        read_labels(AnnotationSource(directory.parent))


@pytest.mark.parametrize("names", ["", "0: unlabeled\n1: ego vehicle\n7: road\n26: car"])
def test_cityscapes_instance_ids(names, tmp_path):
    directory = tmp_path / "gtFine" / "val"
    write_random_image(tmp_path / "leftImg8bit" / "val" / "ulm" / "ulm_01_leftImg8bit.png")
    mask = make_mask(1, 7, 26, 26000, 26001, dtype=np.uint16)
    save_mask(directory / "ulm" / "ulm_01_gtFine_instanceIds.png", mask)
    save_mask(directory / "ulm" / "ulm_01_gtFine_color.png", make_mask(RED))
    write_text(directory / "ulm" / "ulm_01_gtFine_polygons.json", '{"objects": []}')
    if names:
        write_text(directory / "classes.txt", names)
    source = AnnotationSource(directory)
    assert read_segments(source)["ulm/ulm_01_leftImg8bit.png"] == [
        ("car", "crowd", 100),
        *[("car", "thing", 100)] * 2,
        ("road", "stuff", 100),
    ]
    assert np.array_equal(read_labels(source).read_id_map(0) == 0, mask <= 1)


def test_cvat_cityscapes_export_has_its_own_classes(tmp_path):
    write_text(tmp_path / "label_colors.txt", "0 0 0 background\n1 2 3 crate\n4 5 6 lid")
    write_random_image(tmp_path / "imgsFine" / "leftImg8bit" / "default" / "a_leftImg8bit.png")
    mask = make_mask(1001, 2, dtype=np.uint16)
    save_mask(tmp_path / "gtFine" / "default" / "a_gtFine_instanceIds.png", mask)
    assert read_segments(AnnotationSource(tmp_path / "gtFine" / "default")) == {
        "a_leftImg8bit.png": [("crate", "thing", 100), ("lid", "stuff", 100)]
    }
