"""Decoding of videos, and `adapt predict` on them."""

import json
import os
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from label_files import CHECKPOINT
from PIL import Image
from playwright.sync_api import sync_playwright

from adapt.data.dataset import load_panoptic_dataset
from adapt.errors import InputError
from adapt.inference.outputs import Segmentation
from adapt.inference.overlay_video import OverlayVideoWriter
from adapt.inference.video import VideoFile
from adapt.utils.image_io import MAX_PIXELS

TEXTURE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
PIXEL_FORMATS = {"mjpeg": "yuvj420p", "png": "rgb24"}


def draw_frame(number):
    """Return a moving texture whose top left corner encodes `number`."""
    pixels = np.roll(TEXTURE, number, axis=1)
    pixels[:16, :16] = 10 * number
    return pixels


def write_video(path, codec, timestamps=range(4), rate=25, draw=draw_frame, configure=None):
    """Write a frame at each of `timestamps`, which are in units of 1 / `rate` seconds."""
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate)
        stream.cctx.height, stream.cctx.width, _ = draw(0).shape
        stream.cctx.pix_fmt, stream.cctx.gop_size = PIXEL_FORMATS.get(codec, "yuv420p"), 5
        if configure:
            configure(stream)
        for number, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(draw(number))
            frame.pts, frame.duration = timestamp, 1
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def zero_packet(path, index):
    with av.open(path) as container:
        packet = [bytes(packet) for packet in container.demux(video=0)][index]
    path.write_bytes(path.read_bytes().replace(packet, bytes(len(packet))))


def read_frames(path):
    return list(VideoFile(path).read_frames(MAX_PIXELS))


@pytest.fixture
def predict(run_cli, tmp_path):
    return lambda *sources: run_cli("predict", CHECKPOINT, *sources, "--out", tmp_path / "out")


@pytest.fixture
def list_predicted_names(tmp_path):
    return lambda: load_panoptic_dataset(tmp_path / "out" / "panoptic.json").image_names.tolist()


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "mjpeg"), ("a.mp4", "libx264"), ("a.webm", "libvpx-vp9")]
)
def test_frames_after_a_damaged_one_keep_their_numbers(tmp_path, name, codec):
    path = write_video(tmp_path / name, codec, range(20))
    assert [info.number for info, _ in read_frames(path)] == list(range(20))
    zero_packet(path, 9)
    frames = {}
    with pytest.raises(InputError, match=f"{name} is damaged: 19 of the 20 frames"):
        for info, pixels in VideoFile(path).read_frames(MAX_PIXELS):
            frames[info.number] = pixels
    assert [round(frames[n][:12, :12].mean() / 10) for n in range(10, 20)] == list(range(10, 20))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_truncated_video_is_named_each_time(tmp_path, name):
    path = write_video(tmp_path / name, "libx264", range(20))
    os.truncate(path, path.stat().st_size * 3 // 4)
    for _ in range(2):
        with pytest.raises(InputError, match=rf"{name} is damaged \("):
            read_frames(path)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    def configure(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    ((_, actual),) = read_frames(write_video(tmp_path / "a.mov", "png", [0], configure=configure))
    expected = np.rot90(draw_frame(0), degrees // 90)
    np.testing.assert_array_equal(actual, expected[:, ::-1] if is_mirrored else expected)


def test_frame_above_pixel_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.avi exceeds the limit"):
        next(VideoFile(write_video(tmp_path / "a.avi", "mjpeg")).read_frames(1000))


def test_frame_has_the_result_of_the_same_image(predict, tmp_path):
    Image.fromarray(draw_frame(2)).save(tmp_path / "clip.png")
    write_video(tmp_path / "clip.mov", "png", range(3))
    for _ in range(2):  # the second run replaces the first, and does not read its overlays
        predict(tmp_path)
    annotations = json.loads((tmp_path / "out" / "panoptic.json").read_text())["annotations"]
    assert [a["image_id"] for a in annotations] == [*(f"clip_00000{n}" for n in range(3)), "clip"]
    frame_areas, image_areas = ([s["area"] for s in a["segments_info"]] for a in annotations[2:])
    assert image_areas and frame_areas == pytest.approx(image_areas, abs=2)
    assert sorted(p.name for p in tmp_path.glob("out/overlays/*")) == ["clip.jpg", "clip.mp4"]


def test_damaged_videos_are_counted_and_other_inputs_finish(
    predict, list_predicted_names, tmp_path, caplog
):
    (tmp_path / "a.mp4").write_text("not a video")
    zero_packet(write_video(tmp_path / "b.avi", "mjpeg", range(3)), 1)
    write_video(tmp_path / "c.mkv", "libx264", [0])
    with pytest.raises(SystemExit, match="3 of 4 files could not be read"):
        predict(tmp_path, tmp_path / "missing.mov")
    assert list_predicted_names() == ["b.avi#0", "b.avi#2", "c.mkv#0"]
    assert all(name in caplog.text for name in ("a.mp4", "b.avi is damaged", "missing.mov"))


@pytest.mark.parametrize(
    ("owner", "method", "remaining_names"),
    [
        (OverlayVideoWriter, "write_frame", ["b.jpg"]),
        (OverlayVideoWriter, "close", ["b.jpg"]),
        (Segmentation, "draw", []),
    ],
)
def test_failed_overlay_loses_no_prediction(
    predict, list_predicted_names, tmp_path, monkeypatch, owner, method, remaining_names
):
    original_method = getattr(owner, method)

    def call_and_fail(*args):
        original_method(*args)
        raise RuntimeError("no encoder")

    monkeypatch.setattr(owner, method, call_and_fail)
    write_video(tmp_path / "a.avi", "mjpeg", range(2))
    Image.fromarray(TEXTURE).save(tmp_path / "b.png")
    with pytest.raises(SystemExit, match=f"{2 - len(remaining_names)} of 2 overlays could not"):
        predict(tmp_path)
    assert list_predicted_names() == ["a.avi#0", "a.avi#1", "b.png"]
    assert [path.name for path in tmp_path.glob("out/overlays/*")] == remaining_names


def test_latin_1_names_give_valid_json(predict, list_predicted_names, tmp_path):
    stem = os.fsdecode(b"caf\xe9")
    (directory := tmp_path / stem).mkdir()
    Image.fromarray(TEXTURE).save(directory / f"{stem}.png")
    shutil.move(write_video(tmp_path / "a.avi", "mjpeg", [0]), directory / f"{stem}.avi")
    for _ in range(2):
        predict(directory)
    assert list_predicted_names() == ["caf%E9.avi#0", "caf%E9.png"]


@pytest.mark.parametrize(
    ("name", "codec", "rate", "timestamps"),
    [
        ("slow-motion.mov", "libx264", 240, [0, 1, 2, 4, 5]),
        ("variable-rate.webm", "libvpx-vp9", 30, [0, 1, 2, 50, 98]),
    ],
)
def test_overlay_keeps_the_timestamps(predict, tmp_path, name, codec, rate, timestamps):
    predict(path := write_video(tmp_path / name, codec, timestamps, rate))
    overlay_path = tmp_path / "out" / "overlays" / f"{path.stem}.mp4"
    times = [info.time for info, _ in read_frames(overlay_path)]
    assert times == pytest.approx(np.divide(timestamps, rate), abs=1e-3)
    with av.open(overlay_path) as container:
        assert container.duration / 1e6 == pytest.approx((timestamps[-1] + 1) / rate, abs=2e-3)


def test_overlay_keeps_odd_edges_colors_and_pixel_aspect_ratio(tmp_path):
    def configure(stream):
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)

    frames = read_frames(write_video(tmp_path / "a.mp4", "libx264", range(2), configure=configure))
    pixels = np.full((33, 65, 3), (200, 60, 40), np.uint8)
    pixels[-1] = pixels[:, -1] = 255
    writer = OverlayVideoWriter(tmp_path / "b.mp4", (65, 33), frames[0][0])
    writer.write_frame(Image.fromarray(pixels), frames[0][0])
    writer.write_frame(Image.new("RGB", (20, 10)), frames[1][0])  # a stream can change its size
    writer.close()
    (info, actual), (_, resized) = read_frames(tmp_path / "b.mp4")
    assert actual.shape == resized.shape == (34, 66, 3) and info.pixel_aspect_ratio == Fraction(
        4, 3
    )
    assert actual[10, 10] == pytest.approx([200, 60, 40], abs=4)
    assert min(actual[32, 10].min(), actual[10, 64].min()) > 200


def test_overlay_plays_in_browser(browser_path, predict, tmp_path):
    predict(write_video(tmp_path / "a.mov", "png", draw=lambda n: draw_frame(n)[:33, :63]))
    (tmp_path / "page.html").write_text('<video src="out/overlays/a.mp4" muted></video>')
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        page.goto((tmp_path / "page.html").as_uri())
        page.eval_on_selector("video", "video => video.play()")
        page.wait_for_function("document.querySelector('video').ended")
        actual = page.eval_on_selector("video", "v => [v.videoWidth, v.videoHeight, v.duration]")
    assert actual == pytest.approx([640, 336, 4 / 25])


def test_frames_are_saved_for_labelling(run_cli, tmp_path):
    write_video(tmp_path / "clip.mp4", "libx264", range(2))
    args = "predict", CHECKPOINT, tmp_path / "clip.mp4", "--out", tmp_path / "out", "--format"
    with pytest.raises(SystemExit, match="is a video"):
        run_cli(*args, "coco")
    run_cli(*args, "labelme")
    assert sorted(path.name for path in (tmp_path / "out" / "labelme").iterdir()) == [
        f"clip_00000{number}.{suffix}" for number in range(2) for suffix in ("jpg", "json")
    ]
