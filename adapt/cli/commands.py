"""One function per command. `--help` shows each function's docstring."""

import json
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from adapt.cli.console import run_with_error_handling
from adapt.errors import InputError
from adapt.utils.allocator import suspend_garbage_collection
from adapt.utils.deferred_imports import defer_unused_imports

if TYPE_CHECKING:
    from adapt.data.labels.boxes import BoxOptions
    from adapt.inference.predictor import Predictor
    from adapt.run_directory import RunDirectory


def run_demo_command(args: Namespace) -> None:
    """Compare ADAPT with fine-tuning on a synthetic data set."""
    from adapt.report.console_tables import format_step_results
    from adapt.report.image_grid import draw_comparison
    from adapt.workflows.demo import plan_demo_outputs, run_demo

    image_path = args.out / "comparison.png"
    with plan_demo_outputs(args.out, image_path).replace_files():
        runs = run_demo(args.out, args.overrides)
        results = [run.load_results() for run in runs]
        sample_directories = {
            result["method"]: run.get_inference_directory(result["steps"][-1]["step"]) / "samples"
            for run, result in zip(runs, results, strict=True)
        }
        draw_comparison(sample_directories, image_path)
    print(f"\n{format_step_results(results)}\n\nImage: {image_path}")


def run_protocol_command(args: Namespace) -> None:
    """Run all steps of a protocol, skipping the finished ones."""
    _launch_workers(_run_protocol_worker, args)


def run_train_command(args: Namespace) -> None:
    """Train or evaluate one step."""
    _launch_workers(_run_train_worker, args)


def run_study_command(args: Namespace) -> None:
    """Run all variants and seeds of a study, such as a table of the paper, and write a report."""
    from adapt.workflows.sbatch_script import format_sbatch_script
    from adapt.workflows.study import format_shell_script, plan_study

    if args.list or args.sbatch:
        if args.num_machines > 1:
            raise InputError(
                "with --list or --sbatch, each job has one machine; omit --num-machines"
            )
        options = ["--num-gpus", str(args.num_gpus)] if args.num_gpus > 1 else []
        jobs = plan_study(args.study, args.out, _get_overrides(args), args.base)
        print(
            format_sbatch_script(jobs, args.num_gpus)
            if args.sbatch
            else format_shell_script(jobs, options)
        )
    else:
        _launch_workers(_run_study_worker, args)


def run_report_command(args: Namespace) -> None:
    """Generate tables and an HTML report from finished runs."""
    from adapt.report.writer import write_report

    print(f"{write_report(args.runs, args.out)}\n\nReport: {args.out / 'report.html'}")


def run_check_command(args: Namespace) -> None:
    """Validate a data set's files, and count images and segments by class and step."""
    from adapt.report.console_tables import format_dataset_statistics
    from adapt.report.label_page import check_label_page, write_label_page
    from adapt.workflows.check_data import check_data

    if args.out:
        check_label_page(args.out)
    overrides = _get_overrides(args)
    statistics, notes, errors = check_data(
        args.data, args.images, overrides, args.stuff, args.out, _get_box_options(args, overrides)
    )
    sections = (
        *map(format_dataset_statistics, statistics),
        "\n".join(notes),
        "\n".join(errors) or "No errors.",
    )
    print("\n\n".join(filter(None, sections)))
    if args.out:
        write_label_page(args.out, statistics)
    if errors:
        raise InputError(f"{args.data} did not pass the check")


@defer_unused_imports()
def run_predict_command(args: Namespace) -> None:
    """Segment images or videos, and write COCO panoptic files and overlays."""
    with suspend_garbage_collection():
        from adapt.data.formats.label_writers import LABEL_WRITERS
        from adapt.inference.predict_files import predict_files

        predictor, label_writer = _load_predictor(args), None
    if writer_class := LABEL_WRITERS.get(args.format):
        label_writer = writer_class(args.out / writer_class.default_name, predictor.classes)
    num_segmented, failures = predict_files(predictor, args.images, args.out, label_writer)
    json_path = args.out / "panoptic.json"
    print(f"Segmented {num_segmented} image{'s' * (num_segmented != 1)} into {json_path}")
    if label_writer:
        print(f"Model-labelled polygons: {label_writer.path}")
    if failures:
        raise InputError("; ".join(failures))


def run_learn_command(args: Namespace) -> None:
    """Add the classes of labelled images to a model, or train a base model on them."""
    from adapt.data.labels.source import AnnotationSource
    from adapt.report.console_tables import format_learn_result
    from adapt.report.label_page import write_label_page
    from adapt.report.training_page import write_training_page
    from adapt.workflows.learn import learn_classes
    from adapt.workflows.learn_options import LearnOptions

    # Overrides are KEY VALUE pairs, so an odd count means that the first is the checkpoint path.
    checkpoint_path = Path(args.overrides.pop(0)) if len(args.overrides) % 2 else None
    box_options = _get_box_options(args, args.overrides)
    train_source = AnnotationSource(args.data, args.images, args.stuff, box_options)
    val_source = None
    if args.val:
        val_images = args.val_images or args.images
        val_source = AnnotationSource(args.val, val_images, args.stuff, box_options)
    result = learn_classes(
        checkpoint_path,
        train_source,
        val_source,
        args.out,
        args.overrides,
        LearnOptions(args.update, args.size, args.tile, args.model, args.max_objects, args.minutes),
        write_label_page,
    )
    table = format_learn_result(
        result.initial_results, result.final_results, result.trained_class_names
    )
    print("", table, "", *result.notes, sep="\n")
    if page_path := write_training_page(result, table):
        print(f"Curves: {page_path}")
    print(f"Model: {result.checkpoint_path}")


def run_evaluate_command(args: Namespace) -> None:
    """Score a model on labelled images, and write an HTML report of its errors."""
    from adapt.data.labels.source import AnnotationSource
    from adapt.report.console_tables import format_evaluation
    from adapt.report.evaluation_page import check_page_path, write_evaluation_page
    from adapt.workflows.evaluate import evaluate_predictor

    check_page_path(report_path := args.out / "evaluation.html")
    box_options = _get_box_options(args, [arg for pair in args.set for arg in pair])
    source = AnnotationSource(args.data, args.images, args.stuff, box_options)
    result = evaluate_predictor(_load_predictor(args), source, dict(args.set), args.out)
    write_evaluation_page(report_path, f"{args.checkpoint} on {args.data}", *result)
    if args.json:
        print(json.dumps(result.scores))
    else:
        print(f"\n{format_evaluation(result.scores)}\n\nReport: {report_path}")


def run_merge_command(args: Namespace) -> None:
    """Join models that were trained apart on one frozen trunk."""
    from adapt.report.console_tables import format_classes
    from adapt.workflows.edit_model import describe_classes, merge_models

    if len(args.checkpoints) < 2:
        raise InputError("merge needs at least two checkpoints")
    cfg = merge_models(args.checkpoints, args.out)
    print(f"{format_classes(describe_classes(cfg))}\n\nModel: {args.out}")


def run_classes_command(args: Namespace) -> None:
    """List a model's classes, or write a copy with classes renamed or removed."""
    from adapt.checkpoint.serialization import load_checkpoint
    from adapt.report.console_tables import format_classes
    from adapt.workflows.edit_model import describe_classes, edit_classes

    if bool(args.remove or args.rename) != bool(args.out):
        raise InputError("--remove and --rename need --out, and --out needs one of them")
    if args.out:
        cfg = edit_classes(args.checkpoint, args.remove, args.rename, args.out)
    else:
        cfg = load_checkpoint(args.checkpoint).cfg
    rows, footer = describe_classes(cfg), f"\n\nModel: {args.out}" if args.out else ""
    print(json.dumps(rows) if args.json else format_classes(rows) + footer)


def run_convert_command(args: Namespace) -> None:
    """Convert official or transformers Mask2Former weights to a checkpoint."""
    from adapt.workflows.convert import convert_checkpoint

    cfg = convert_checkpoint(args.source, args.out, args.classes, args.task, args.test_size)
    print(f"Wrote {args.out}: {cfg.MODEL.BACKBONE.NAME}, {len(cfg.MODEL.CLASSES[0])} classes")


def run_export_command(args: Namespace) -> None:
    """Export a checkpoint to ONNX, and verify it with onnxruntime."""
    from adapt.inference.onnx_export import export_onnx

    agreement = export_onnx(args.checkpoint, args.out, args.images, args.int8)
    print(f"Wrote {args.out}" + (f"; it agrees with the model on {agreement}" if agreement else ""))


def run_bench_command(args: Namespace) -> None:
    """Benchmark inference and training against the Mask2Former in transformers."""
    from adapt.bench.runner import compare_methods, run_benchmark
    from adapt.report.console_tables import format_benchmark, format_method_costs

    benchmark = compare_methods if args.methods else run_benchmark
    format_results = format_method_costs if args.methods else format_benchmark
    results = benchmark(args.rounds, args.overrides)
    print(json.dumps(results) if args.json else format_results(results))


def run_score_command(args: Namespace) -> None:
    """Compute PQ from two COCO panoptic files."""
    from adapt.evaluation.file_evaluation import evaluate_panoptic_files
    from adapt.report.console_tables import format_pq_summary

    scores = evaluate_panoptic_files(args.ground_truth, args.predictions)
    print(json.dumps(scores) if args.json else format_pq_summary(scores))


def run_prepare_command(args: Namespace) -> None:
    """Convert the ADE20K download to COCO panoptic format."""
    from adapt.data.ade20k import prepare_ade20k
    from adapt.data.builtin import ADE20K_DIRECTORY_NAME, get_datasets_root

    directory = args.directory or get_datasets_root() / ADE20K_DIRECTORY_NAME
    prepare_ade20k(directory)
    print(f"Prepared {directory}")


def _load_predictor(args: Namespace) -> "Predictor":
    from adapt.inference.predictor import Predictor

    thresholds = dict(args.threshold)
    return Predictor(
        args.checkpoint,
        dict(args.set),
        args.tile,
        threshold=thresholds.pop("", None),
        class_thresholds=thresholds,
        min_area=args.min_area,
    )


def _get_box_options(args: Namespace, overrides: list[str]) -> "BoxOptions":
    from adapt.config import parse_overrides
    from adapt.data.labels.boxes import BoxOptions
    from adapt.inference.box_masks import SamBoxSegmenter

    if args.ignore_boxes:
        return BoxOptions()
    device_name = parse_overrides(overrides).get("MODEL.DEVICE", "auto")
    return BoxOptions(SamBoxSegmenter(args.box_model, device_name), args.segment_rectangles)


def _get_overrides(args: Namespace, protocol: str | Path = "") -> list[str]:
    from adapt.config import load_preset_overrides

    presets = (load_preset_overrides(name, protocol) for name in args.preset)
    return [*(arg for preset in presets for arg in preset), *args.overrides]


def _launch_workers(command: Callable[[Namespace], None], args: Namespace) -> None:
    from adapt.engine.launch import LaunchConfig, launch

    launch_config = LaunchConfig(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    launch(partial(_run_worker, command, args), launch_config)


def _run_worker(command: Callable[[Namespace], None], args: Namespace) -> None:
    from detectron2.utils import comm

    run_with_error_handling(command, args, is_quiet=not comm.is_main_process())


def _run_protocol_worker(args: Namespace) -> None:
    from adapt.workflows.protocol_runner import run_protocol

    overrides = _get_overrides(args, args.protocol)
    _print_results(run_protocol(args.protocol, overrides, args.base, args.rescore))


def _run_train_worker(args: Namespace) -> None:
    from adapt.config import resolve_config_path
    from adapt.workflows.protocol_runner import run_protocol_step

    overrides = _get_overrides(args, resolve_config_path(args.config_file).parent)
    _print_results(run_protocol_step(args.config_file, overrides, args.resume, args.eval_only))


def _run_study_worker(args: Namespace) -> None:
    from detectron2.utils import comm

    from adapt.workflows.study import plan_study, run_jobs

    runs = run_jobs(plan_study(args.study, args.out, _get_overrides(args), args.base))
    if comm.is_main_process():
        report_directory = args.out / "reports" / Path(args.study).stem
        run_report_command(Namespace(runs=runs, out=report_directory))


def _print_results(run: "RunDirectory") -> None:
    from detectron2.utils import comm

    from adapt.report.console_tables import format_step_results

    if comm.is_main_process():
        print(f"\n{format_step_results([run.load_results()])}\n\nResults: {run.results_path}")
