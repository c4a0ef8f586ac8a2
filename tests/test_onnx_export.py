"""Tests of `adapt export` and examples/onnx_segments.py."""

import runpy
import shutil

import numpy as np
import onnx
import pytest
from conftest import ROOT
from onnxruntime import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxscript import ir
from PIL import Image

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint, save_checkpoint
from adapt.cli import main
from adapt.data.dataset import load_panoptic_dataset
from adapt.inference import onnx_export, onnx_quantization
from adapt.inference.onnx_verification import SegmentMap, compute_agreement
from adapt.steps import override_config
from adapt.thresholds import override_thresholds

pytestmark = pytest.mark.integration
segment_image = runpy.run_path(ROOT / "examples" / "onnx_segments.py")["segment_image"]


@pytest.fixture(scope="module")
def image_directory(synthetic_dataset):
    return load_panoptic_dataset(synthetic_dataset[1]).image_root


def export_model(checkpoint_path, directory):
    main(["export", str(checkpoint_path), "--out", str(directory / "model.onnx")])
    return directory / "model.onnx"


def save_with_config(source_path, edit_config, path):
    checkpoint = load_checkpoint(source_path)
    save_checkpoint(path, edit_config(checkpoint.cfg), checkpoint.weights, {})
    return path


def assert_matches_predictor(model_path, predictor, image_directory, tmp_path):
    """Compare all outputs at several image sizes, and return the names of the segments."""
    sizes, names = [(64, 64), (75, 64), (31, 47), (700, 450), (1, 1)], set()
    for image_path, size in zip(sorted(image_directory.iterdir()), sizes, strict=False):
        Image.open(image_path).resize(size).save(tmp_path / "image.png")
        id_map, segments = segment_image(model_path, tmp_path / "image.png")
        expected = predictor(tmp_path / "image.png")
        assert id_map.shape == size[::-1] and (id_map == expected.ids).mean() > 0.99
        assert [s["name"] for s in segments] == [s.name for s in expected.segments]
        expected_scores = [s.score for s in expected.segments]
        assert [s["score"] for s in segments] == pytest.approx(expected_scores, abs=0.02)
        for segment_id, segment in enumerate(segments, 1):
            left, top, right, bottom = Image.fromarray(id_map == segment_id).getbbox()
            assert segment["bbox"] == [left, top, right - left, bottom - top]
        names |= {segment["name"] for segment in segments}
    return names


def test_one_head_and_its_int8_graph(trained_run, image_directory, run_cli, tmp_path, monkeypatch):
    checkpoint_path = trained_run.get_final_checkpoint_path(2)
    model_path = export_model(checkpoint_path, tmp_path)
    predictor = Predictor(checkpoint_path)
    assert len(assert_matches_predictor(model_path, predictor, image_directory, tmp_path)) > 1
    original_bytes = model_path.read_bytes()
    assert str(ROOT).encode() not in original_bytes

    # Tracing takes most of the time, so the other exports reuse this graph.
    def load_graph(*_):
        return ir.from_proto(onnx.load_from_string(original_bytes))

    monkeypatch.setattr(onnx_export, "build_onnx_model", load_graph)
    output_path = shutil.copy(model_path, tmp_path / "int8.onnx")
    options = "--int8", "--images", image_directory, "--out"
    with pytest.raises(SystemExit, match="no linear layer of 256 or more channels"):
        run_cli("export", checkpoint_path, *options, output_path)
    with pytest.raises(SystemExit, match="other class probabilities or masks than PyTorch"):
        run_cli("export", trained_run.get_final_checkpoint_path(1), "--out", output_path)

    monkeypatch.setattr(onnx_quantization, "MIN_CHANNELS", 64)
    with monkeypatch.context() as patch:
        patch.setattr(onnx_quantization, "MAX_WEIGHT", 0.4)  # every weight rounds to 0
        for path in (output_path, tmp_path / "new.onnx"):
            with pytest.raises(SystemExit, match=r"int8 graph of .* only .* no file was written"):
                run_cli("export", checkpoint_path, *options, path)
    assert output_path.read_bytes() == original_bytes and not (tmp_path / "new.onnx").exists()

    assert "it agrees with the model" in run_cli("export", checkpoint_path, *options, output_path)
    assert "MatMulInteger" in {node.op_type for node in onnx.load(output_path).graph.node}
    assert output_path.stat().st_size < len(original_bytes)


def test_heads_of_two_sizes_with_routing_and_class_thresholds(
    trained_run, synthetic_dataset, image_directory, run_cli, tmp_path
):
    args = "--data", synthetic_dataset[0], "--out", tmp_path, "INPUT.MIN_SIZE_TEST", 48
    run_cli("learn", trained_run.get_final_checkpoint_path(0), *args, "SOLVER.MAX_ITER", 40)

    def edit_config(cfg):
        cfg = override_config(cfg, {"CONT.ADAPT_PLUS.ROUTING_THRESHOLD": 0.9}, "the test")
        return override_thresholds(cfg, None, {"sky": 1.0})

    learned_path = tmp_path / "step1" / "model_final.pth"
    checkpoint_path = save_with_config(learned_path, edit_config, tmp_path / "model.pth")
    model_path, predictor = export_model(checkpoint_path, tmp_path), Predictor(checkpoint_path)
    names = assert_matches_predictor(model_path, predictor, image_directory, tmp_path)
    assert "grass" in names and "sky" not in names

    branches = [
        onnx.helper.get_node_attr_value(node, "then_branch")
        for node in onnx.load(model_path).graph.node
        if node.op_type == "If"
    ]
    assert sum(any(node.op_type == "Softmax" for node in b.node) for b in branches) == 2
    session, images = InferenceSession(model_path), [np.zeros((64, 64, 3), np.uint8)]
    images += [np.asarray(Image.open(path)) for path in image_directory.iterdir()]
    query_counts = {len(session.run(["probabilities"], {"image": i})[0]) for i in images}
    assert len(query_counts) > 1  # only some images need both heads


def test_graph_of_a_tiled_model_accepts_only_tiles(image_directory, run_cli, tmp_path):
    def edit_config(cfg):
        return override_config(cfg, {"INPUT.TILE_SIZE": 48}, "the test")

    source_path = ROOT / "tests" / "formats" / "v2_vit" / "model_final.pth"
    checkpoint_path = save_with_config(source_path, edit_config, tmp_path / "model.pth")
    args = "--out", tmp_path / "model.onnx", "--images", min(image_directory.iterdir())
    assert "100.0% of segments" in run_cli("export", checkpoint_path, *args)
    with pytest.raises(InvalidArgument, match="Got: 64 Expected: 48"):
        segment_image(tmp_path / "model.onnx", min(image_directory.iterdir()))


@pytest.mark.parametrize("name", [".", "missing.png"])
def test_images_must_exist(run_cli, tmp_path, name):
    with pytest.raises(SystemExit, match="is not an image, or a directory that has images"):
        run_cli("export", "voc", "--out", tmp_path / "model.onnx", "--images", tmp_path / name)


def test_agreement_ignores_the_order_of_segments_but_not_their_classes():
    expected = SegmentMap(np.array([[0, 1, 1, 2, 3]], np.int32), np.array([7, 8, 9]))
    actual = SegmentMap(np.array([[0, 3, 3, 1, 2]], np.int32), np.array([8, 5, 7]))
    assert compute_agreement([(actual, expected)]) == pytest.approx((4 / 5, 2 / 3))
    empty = SegmentMap(np.zeros((1, 5), np.int32), np.array([], np.int64))
    assert compute_agreement([(empty, expected)]) == pytest.approx((1 / 5, 0))
    assert compute_agreement([(empty, empty)]) == (1, 1)
