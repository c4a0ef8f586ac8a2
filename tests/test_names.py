"""Tests of file name and class name resolution, which all commands share."""

import json

import pytest
from label_files import edit_json, make_id_map, write_panoptic, write_random_image

from adapt.categories import match_class_names
from adapt.data.image_search import list_image_files
from adapt.data.labels.file_names import Unresolved, resolve_file_names
from adapt.errors import InputError


def resolve_names(names, candidates):
    results = resolve_file_names(names, candidates, "under photos", ("/", "home", "photos"))
    return [None if isinstance(result, Unresolved) else candidates[result] for result in results]


@pytest.mark.parametrize(
    ("name", "candidates", "expected"),
    [
        ("https://host/bucket/a%20b.jpg?sig=x/y#z", ["a b.jpg"], "a b.jpg"),
        ("/data/local-files/?d=set/site2/a.jpg", ["site1/a.jpg", "site2/a.jpg"], "site2/a.jpg"),
        ("C:\\photos\\Site2\\A.JPG", ["site1/a.jpg", "site2/a.jpg"], "site2/a.jpg"),
        ("x/A.jpg", ["a.jpg", "A.jpg"], "A.jpg"),
        ("a#1?.jpg", ["a#1?.jpg"], "a#1?.jpg"),
        ("a.jpg", ["a.jpg", "site1/a.jpg"], "a.jpg"),
        ("a.jpg", ["site1/a.jpg", "site2/a.jpg"], None),
        ("site2/a.jpg", ["site1/a.jpg"], None),
        ("site2/a.jpg", ["a.jpg", "site2/b.jpg"], None),
        ("site2/images/a.jpg", ["site1/images/a.jpg"], None),
        ("images/2/a.jpg", ["images/1/a.jpg"], None),
        ("", ["a.jpg"], None),
    ],
)
def test_file_name_resolves_to_expected_candidate(name, candidates, expected):
    assert resolve_names([name], candidates) == [expected]


def test_other_file_names_exclude_ambiguous_candidate():
    actual = resolve_names(["site1/b.jpg", "site2/a.jpg"], ["a.jpg", "site1/b.jpg"])
    assert actual == ["site1/b.jpg", None]
    assert resolve_names(["site1/a.jpg", "site2/a.jpg"], ["a.jpg"]) == ["a.jpg", None]


def test_symbolic_links_are_followed_without_cycles(tmp_path):
    write_random_image(tmp_path / "photos" / "site1" / "a.png")
    write_random_image(tmp_path / "disk" / "a.png")
    (tmp_path / "photos" / "site2").symlink_to(tmp_path / "disk")
    (tmp_path / "disk" / "cycle").symlink_to(tmp_path / "photos")
    paths = list_image_files(tmp_path / "photos")
    assert [path.parent.name for path in paths] == ["site1", "site2"]


def test_class_names_match_unless_ambiguous():
    names = ["A", "road, route", "door, front", "door, back", "sky"]
    classes = [{"id": index, "name": name} for index, name in enumerate(names)]
    matches = match_class_names(["a", "A", "Road", "SKY ", "moon"], classes, "f.json")
    assert [match and match["id"] for match in matches] == [None, 0, 1, 4, None]
    for ambiguous_names in (["door"], ["Sky", "SKY"]):
        with pytest.raises(InputError, match=r"f.json: .* may be the class"):
            match_class_names(ambiguous_names, classes, "f.json")


def test_score_resolves_file_and_class_names(tmp_path, run_cli):
    id_maps, names = [make_id_map(0), make_id_map(30)], ["clip1/f.png", "clip2/f.png"]
    ground_truth = write_panoptic(
        tmp_path / "ground_truth", id_maps, [f"set/{name}" for name in names], ["Road"]
    )
    predictions = write_panoptic(
        tmp_path / "predictions", id_maps[::-1], names[::-1], ["road, route"]
    )
    for paths in ((ground_truth.path, predictions.path), (predictions.path, ground_truth.path)):
        assert json.loads(run_cli("score", *paths, "--json"))["All"]["pq"] == 1
    edit_json(predictions.path, lambda c: c["images"][0].update(file_name="clip3/f.png"))
    with pytest.raises(SystemExit, match=r"no prediction for image 2: set/clip2/f.png"):
        run_cli("score", ground_truth.path, predictions.path)
