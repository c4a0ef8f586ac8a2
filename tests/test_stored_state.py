"""Tests of checkpoint validation and data set fingerprints."""

import pickle
import random

import numpy as np
import pytest
import torch
from label_files import CHECKPOINT, make_id_map, write_panoptic, write_random_image

from adapt import Predictor
from adapt.checkpoint import serialization
from adapt.checkpoint.serialization import load_checkpoint
from adapt.data import fingerprints
from adapt.data.build import sample_train_batches
from adapt.data.dataset import load_panoptic_dataset
from adapt.errors import InputError
from adapt.run_directory import RunDirectory


def test_flipped_bit_is_rejected_or_does_not_change_checkpoint(tmp_path):
    checkpoint_bytes, expected = CHECKPOINT.read_bytes(), load_checkpoint(CHECKPOINT)
    offsets = [
        checkpoint_bytes.index(b"grass"),
        *random.Random(0).sample(range(len(checkpoint_bytes)), 20),
    ]
    rejected_offsets = []
    for offset in offsets:
        (tmp_path / "a.pth").write_bytes(
            checkpoint_bytes[:offset]
            + bytes([checkpoint_bytes[offset] ^ 1])
            + checkpoint_bytes[offset + 1 :]
        )
        try:
            actual = load_checkpoint(tmp_path / "a.pth")
        except InputError:
            rejected_offsets.append(offset)
        else:  # the bit was in padding or in a redundant header field
            assert (actual.cfg, actual.digest) == (expected.cfg, expected.digest)
    assert rejected_offsets[0] == offsets[0]


def test_weight_digest_mismatch_raises_input_error(tmp_path):
    contents = torch.load(CHECKPOINT)
    contents["model"]["decoder.norm.bias"][0] += 1
    torch.save(contents, tmp_path / "a.pth")
    with pytest.raises(InputError, match=r"a.pth .* do not match its digest"):
        load_checkpoint(tmp_path / "a.pth")


@pytest.mark.parametrize("max_bytes", [0, fingerprints.MAX_CHECKSUM_BYTES])
def test_edit_with_same_file_size_changes_fingerprint(tmp_path, monkeypatch, max_bytes):
    monkeypatch.setattr(fingerprints, "MAX_CHECKSUM_BYTES", max_bytes)
    labels = write_panoptic(tmp_path, [make_id_map(0)], ["a.TIF"])
    dataset = load_panoptic_dataset(labels.path, labels.image_directory)
    digests = fingerprints.Fingerprint(dataset, np.arange(1)).compute_digests()
    write_random_image(labels.image_directory / "a.TIF", seed=1)
    edited_fingerprint = fingerprints.Fingerprint(dataset, np.arange(1))
    assert not edited_fingerprint.matches_digests(digests, tmp_path / "record.json")
    # A checkpoint without a digest of the contents is compared by labels and file sizes.
    del digests[fingerprints.CONTENTS_KEY]
    assert edited_fingerprint.matches_digests(digests, tmp_path / "record.json")


def test_run_resumes_after_file_repair_but_not_after_other_edits(tmp_path, run_cli, make_overrides):
    names = [f"{index}.png" for index in range(6)]
    labels = write_panoptic(tmp_path, [make_id_map(0)] * 6, names)
    val_labels = write_panoptic(tmp_path / "val", [make_id_map(0)])
    config_values = {
        "DATASETS.TRAIN": labels.path,
        "DATASETS.TRAIN_IMAGES": labels.image_directory,
        "DATASETS.TEST": val_labels.path,
        "DATASETS.TEST_IMAGES": val_labels.image_directory,
        "CONT.BASE_CLS": 0,
        "SOLVER.IMS_PER_BATCH": 2,
        "SOLVER.MAX_ITER": 3,
        "SOLVER.CHECKPOINT_PERIOD": 1,
    }
    run = RunDirectory(tmp_path / "run")
    overrides = make_overrides(run.root, *sum(config_values.items(), ()))
    command = "train", "--config-file", "demo/step0.yaml", "--resume", *overrides
    image_order = [key.image_index for key in next(sample_train_batches(np.arange(6), (42, 0), 6))]
    paths = [labels.image_directory / names[index] for index in image_order]
    for path in paths[-2:]:
        path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(SystemExit, match=r"is truncated.* 1 more invalid"):
        run_cli(*command)
    for index in image_order[-2:]:
        write_random_image(labels.image_directory / names[index], seed=index)
    write_random_image(paths[0], seed=99)
    with pytest.raises(SystemExit, match="trained from other labels or images"):
        run_cli(*command)
    write_random_image(paths[0], seed=image_order[0])
    run_cli(*command)
    assert "resuming after" in (run.get_step_directory(0) / "log.txt").read_text()
    assert run.get_final_checkpoint_path(0).exists()


class CodeExecutionPayload:
    def __reduce__(self):
        return print, ("executed",)


@pytest.mark.parametrize(
    ("name", "write_file", "message"),
    [
        ("a.pth", lambda valid_path, path: path.touch(), "is truncated"),
        ("a.pth", lambda valid_path, path: path.write_text("hello"), "is truncated"),
        (
            "a.pth",
            lambda valid_path, path: path.write_bytes(valid_path.read_bytes()[:9999]),
            "is truncated",
        ),
        (
            "a.pth",
            lambda valid_path, path: torch.save({"model": {}}, path),
            "not an ADAPT checkpoint",
        ),
        ("a.pth", lambda valid_path, path: torch.save({"format_version": 9}, path), "has format 9"),
        (
            "a.pth",
            lambda valid_path, path: torch.save(CodeExecutionPayload(), path),
            "objects other than tensors",
        ),
        (
            "a.pkl",
            lambda valid_path, path: path.write_bytes(pickle.dumps(CodeExecutionPayload())),
            "objects other than tensors",
        ),
    ],
)
def test_invalid_checkpoint_raises_input_error(
    trained_run, tmp_path, capsys, name, write_file, message
):
    write_file(trained_run.get_final_checkpoint_path(0), tmp_path / name)
    with pytest.raises(InputError, match=f"{name}:? .*{message}"):
        Predictor(tmp_path / name)
    assert "executed" not in capsys.readouterr().out


def test_missing_tensor_raises_input_error(trained_run, tmp_path):
    contents = torch.load(trained_run.get_final_checkpoint_path(1))
    del contents["model"]["base_decoder.norm.bias"]
    contents["digest"] = serialization.compute_weights_digest(contents["model"])
    torch.save(contents, tmp_path / "a.pth")
    with pytest.raises(InputError, match=r"base_decoder.norm.bias is missing"):
        Predictor(tmp_path / "a.pth")
