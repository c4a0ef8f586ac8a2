"""Migration of the contents of older checkpoints to the current format version."""

from typing import Any

# Version 2 added config keys and optional tensors to version 1, all with valid defaults.
# Version 3 adds MODEL.STEPS, whose default describes the single head of earlier versions. It also
# gives the name adapt_plus to a method with a head for each step, and changes SimCIS's decoder.
FORMAT_VERSION = 3

_SHARED_STUDENT_KEYS = (
    "MODEL.FROZEN_STEPS",
    "MODEL.FROZEN_METHOD",
    "MODEL.UPDATED_CLASSES",
    "CONT.ADAPT_PLUS.OBJECTNESS_POWER",
    "CONT.ADAPT_PLUS.TOKEN_ADAPTER",
    "CONT.ADAPT_PLUS.MASK_CORRECTION",
)
_REMOVED_KEYS = *_SHARED_STUDENT_KEYS, "CONT.UPDATE", "CONT.ADAPT_PLUS.CLASS_AGNOSTIC"


def migrate_contents(contents: dict[str, Any]) -> dict[str, Any]:
    """Return the validated `contents` of a checkpoint file as the current version stores them."""
    if contents["format_version"] == FORMAT_VERSION:
        return contents
    stored_config, weights = contents["config"], contents["model"]
    config = {key: value for key, value in stored_config.items() if key not in _REMOVED_KEYS}
    if "simcis" in (stored_config.get("CONT.METHOD"), stored_config.get("MODEL.FROZEN_METHOD")):
        config["CONT.SIMCIS.LEGACY_DECODER"] = True
    if config.get("CONT.METHOD") == "adapt_plus" and len(contents["classes"]) > 1:
        config |= {
            f"CONT.SHARED_STUDENT.{key.rpartition('.')[2]}": (
                "shared_student" if value == "adapt_plus" else value
            )
            for key, value in stored_config.items()
            if key in _SHARED_STUDENT_KEYS
        }
        config["CONT.METHOD"] = "shared_student"
        config["MODEL.META_ARCHITECTURE"] = "SharedStudentMask2Former"
        # Only training read the teacher and the token moments.
        weights = {k: t for k, t in weights.items() if not k.startswith(("teacher", "method."))}
    return contents | {"config": config, "model": weights}
