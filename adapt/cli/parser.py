"""The argument parser of the `adapt` command and its subcommands."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

from adapt import __version__
from adapt.cli import commands

PRESET_DIRECTORY = Path(__file__).parent.parent / "configs" / "presets"
CHECKPOINT_HELP = "a file, or coco or voc for a starter model"
IMAGES_HELP = "the image directory, if the labels do not locate their images"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("adapt", description="Continual panoptic segmentation with ADAPT.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, command: Callable[[Namespace], None]) -> ArgumentParser:
        summary = command.__doc__
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=command)
        return subparser

    demo_parser = add_command("demo", commands.run_demo_command)
    demo_parser.add_argument("--out", type=Path, default=Path("output/demo"), metavar="DIR")
    _add_overrides_argument(demo_parser)

    protocol_parser = add_command("protocol", commands.run_protocol_command)
    protocol_parser.add_argument(
        "protocol", help="a directory of step configs, or a built-in name, such as ade20k/100-10"
    )
    protocol_parser.add_argument(
        "--base", type=Path, metavar="CHECKPOINT", help="import CHECKPOINT as step 0"
    )
    protocol_parser.add_argument(
        "--rescore", type=Path, metavar="RUN_DIR", help="reuse all models of a finished run"
    )
    _add_training_arguments(protocol_parser)

    train_parser = add_command("train", commands.run_train_command)
    train_parser.add_argument("--config-file", required=True, metavar="FILE")
    train_parser.add_argument(
        "--resume", action="store_true", help="resume from the last checkpoint"
    )
    train_parser.add_argument(
        "--eval-only", action="store_true", help="evaluate the step's final weights"
    )
    _add_training_arguments(train_parser)

    study_parser = add_command("study", commands.run_study_command)
    study_parser.add_argument(
        "study", help="a YAML file, or a built-in name, such as table2 or facades"
    )
    study_parser.add_argument("--out", type=Path, default=Path("output/studies"), metavar="DIR")
    study_parser.add_argument(
        "--base", type=Path, metavar="CHECKPOINT", help="import CHECKPOINT as step 0"
    )
    study_parser.add_argument(
        "--list", action="store_true", help="print the commands without running"
    )
    study_parser.add_argument(
        "--sbatch", action="store_true", help="with --list, print a script for SLURM"
    )
    _add_training_arguments(study_parser)

    report_parser = add_command("report", commands.run_report_command)
    report_parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN_DIR", help="searched recursively"
    )
    report_parser.add_argument("--out", type=Path, required=True, metavar="DIR")

    check_parser = add_command("check", commands.run_check_command)
    check_parser.add_argument("data", help="a protocol, a config, a data set's name, or labels")
    check_parser.add_argument("--images", default="", metavar="DIR", help=IMAGES_HELP)
    check_parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write labels.html, which shows what was read"
    )
    _add_reader_arguments(check_parser)
    _add_config_arguments(check_parser)

    predict_parser = add_command("predict", commands.run_predict_command)
    predict_parser.add_argument("checkpoint", type=Path, help=CHECKPOINT_HELP)
    predict_parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE_OR_DIR_OR_VIDEO")
    predict_parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    predict_parser.add_argument(
        "--format",
        choices=["coco", "yolo", "labelme"],
        help="also write polygons for a labelling tool",
    )
    _add_prediction_arguments(predict_parser)

    learn_parser = add_command("learn", commands.run_learn_command)
    learn_parser.usage = (
        "adapt learn [CHECKPOINT] --data LABELS --out DIR [options] [KEY VALUE ...]"
    )
    _add_label_arguments(learn_parser)
    learn_parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    learn_parser.add_argument(
        "--val",
        type=Path,
        metavar="LABELS",
        help="validation annotations; disables the hold-out split",
    )
    learn_parser.add_argument("--val-images", type=Path, metavar="DIR", help="default: --images")
    learn_parser.add_argument(
        "--update", action="append", default=[], metavar="NAME", help="train an existing class too"
    )
    learn_parser.add_argument(
        "--size",
        type=int,
        metavar="PIXELS",
        help="the long side of the input; default: by the labels",
    )
    _add_tile_argument(learn_parser)
    learn_parser.add_argument(
        "--model", choices=["small", "base"], help="the DINOv2 of a first model; default: small"
    )
    learn_parser.add_argument(
        "--max-objects", type=int, metavar="N", help="per image; default: by the labels"
    )
    learn_parser.add_argument(
        "--minutes",
        type=float,
        metavar="M",
        help="train this long in all; also extends a finished run",
    )
    _add_overrides_argument(learn_parser)

    evaluate_parser = add_command("evaluate", commands.run_evaluate_command)
    evaluate_parser.add_argument("checkpoint", type=Path, help=CHECKPOINT_HELP)
    _add_label_arguments(evaluate_parser)
    evaluate_parser.add_argument(
        "--out",
        type=Path,
        default=Path("output/evaluation"),
        metavar="DIR",
        help="output directory for evaluation.html",
    )
    evaluate_parser.add_argument(
        "--json", action="store_true", help="print panopticapi's result layout"
    )
    _add_prediction_arguments(evaluate_parser)

    merge_parser = add_command("merge", commands.run_merge_command)
    merge_parser.add_argument(
        "checkpoints", type=Path, nargs="+", metavar="CHECKPOINT", help=CHECKPOINT_HELP
    )
    merge_parser.add_argument("--out", type=Path, required=True, metavar="OUT.pth")

    classes_parser = add_command("classes", commands.run_classes_command)
    classes_parser.add_argument("checkpoint", type=Path, help=CHECKPOINT_HELP)
    classes_parser.add_argument("--json", action="store_true", help="print the classes as JSON")
    classes_parser.add_argument("--remove", action="append", default=[], metavar="NAME")
    classes_parser.add_argument(
        "--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW")
    )
    classes_parser.add_argument("--out", type=Path, metavar="OUT.pth", help="for the edited model")

    convert_parser = add_command("convert", commands.run_convert_command)
    convert_parser.add_argument(
        "source", help="a .pkl or .pth file, or a transformers directory or hub name"
    )
    convert_parser.add_argument("--out", type=Path, required=True, metavar="OUT.pth")
    convert_parser.add_argument(
        "--classes", type=Path, metavar="JSON", help="COCO `categories`, if not ADE20K's or COCO's"
    )
    convert_parser.add_argument(
        "--task", choices=["panoptic", "semantic"], help="default: from the source's name"
    )
    convert_parser.add_argument(
        "--test-size",
        type=int,
        nargs=2,
        metavar=("SHORT", "LONG"),
        help="default: the official test size",
    )

    export_parser = add_command("export", commands.run_export_command)
    export_parser.add_argument("checkpoint", type=Path, help=CHECKPOINT_HELP)
    export_parser.add_argument("--out", type=Path, required=True, metavar="MODEL.onnx")
    export_parser.add_argument(
        "--int8", action="store_true", help="quantize the large linear layers, for a CPU"
    )
    export_parser.add_argument(
        "--images",
        type=Path,
        nargs="+",
        default=[],
        metavar="IMAGE_OR_DIR",
        help="write the graph only if it agrees with the model on these",
    )

    bench_parser = add_command("bench", commands.run_bench_command)
    bench_parser.add_argument("--json", action="store_true", help="print the results as JSON")
    bench_parser.add_argument(
        "--rounds", type=int, default=3, metavar="N", help="timed runs per workload"
    )
    bench_parser.add_argument(
        "--methods", action="store_true", help="compare methods, as in Table 6"
    )
    _add_overrides_argument(bench_parser)

    score_parser = add_command("score", commands.run_score_command)
    score_parser.add_argument("ground_truth", type=Path, metavar="GROUND_TRUTH.json")
    score_parser.add_argument("predictions", type=Path, metavar="PREDICTIONS.json")
    score_parser.add_argument(
        "--json", action="store_true", help="print panopticapi's result layout"
    )

    prepare_parser = add_command("prepare", commands.run_prepare_command)
    prepare_parser.add_argument(
        "directory", type=Path, nargs="?", help="default: $DETECTRON2_DATASETS/ADEChallengeData2016"
    )
    return parser


def _add_label_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        required=True,
        metavar="LABELS",
        help="COCO JSON, a YOLO data.yaml, or a directory of LabelMe, VOC XML or PNG mask files",
    )
    parser.add_argument("--images", type=Path, metavar="DIR", help=IMAGES_HELP)
    _add_reader_arguments(parser)


def _add_tile_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--tile", type=int, metavar="SIZE", help="use overlapping tiles at full resolution"
    )


def _parse_threshold(text: str) -> tuple[str, float]:
    """Return the class name, or "" for all classes, and the value of a --threshold argument."""
    name, _, value = text.rpartition("=")
    try:
        return name, float(value)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a number, or NAME=number") from None


def _add_prediction_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=_parse_threshold,
        action="append",
        default=[],
        metavar="[NAME=]VALUE",
        help="the score that a segment must exceed, for one class or for all others",
    )
    parser.add_argument(
        "--min-area", type=int, default=0, metavar="PIXELS", help="remove smaller segments"
    )
    _add_tile_argument(parser)
    parser.add_argument(
        "--set",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="override an inference config key, such as MODEL.DEVICE or CONT.FUSION",
    )


def _add_reader_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--stuff", action="append", default=[], metavar="NAME", help="a class without instances"
    )
    parser.add_argument(
        "--box-model",
        default="facebook/sam2.1-hiera-tiny",
        metavar="NAME_OR_DIR",
        help="the SAM 2 model that makes masks from boxes (default: %(default)s)",
    )
    box_group = parser.add_mutually_exclusive_group()
    box_group.add_argument(
        "--segment-rectangles", action="store_true", help="treat LabelMe's rectangles as boxes"
    )
    box_group.add_argument(
        "--ignore-boxes", action="store_true", help="ignore the objects that have only a box"
    )


def _add_training_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--num-gpus", type=int, default=1, metavar="N", help="GPUs per machine")
    parser.add_argument("--num-machines", type=int, default=1, metavar="N")
    parser.add_argument("--machine-rank", type=int, default=0, metavar="N")
    parser.add_argument("--dist-url", default="", metavar="URL", help="tcp://FIRST_MACHINE:PORT")
    _add_config_arguments(parser)


def _add_config_arguments(parser: ArgumentParser) -> None:
    preset_names = ", ".join(sorted(path.stem for path in PRESET_DIRECTORY.glob("*.yaml")))
    parser.add_argument(
        "--preset",
        action="append",
        default=[],
        metavar="NAME",
        help=f"a YAML file, or {preset_names}",
    )
    _add_overrides_argument(parser)


def _add_overrides_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY VALUE", help="config overrides"
    )
