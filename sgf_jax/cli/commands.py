"""The handler of each command, which calls the library and prints its result.

Each handler imports only what it needs, so that its command starts sooner.
"""

import json
from argparse import Namespace
from pathlib import Path

from sgf_jax import api
from sgf_jax.cli.tables import print_config, print_inspection, print_model_info, print_scores
from sgf_jax.console import get_logger
from sgf_jax.schema.fields import AUTO
from sgf_jax.schema.loading import load_config
from sgf_jax.schema.reference import describe_fields

logger = get_logger(__name__)

# `sgf bench` uses the SFFNet paper's values where a config leaves them to the data and the devices.
_BENCH_BATCH_SIZE = 8
_BENCH_IMAGE_SIZE = 640


def run_demo(args: Namespace) -> None:
    """Runs `sgf demo`."""
    from sgf_jax import demo

    config = load_config(f"{args.model}:n,demo", args.overrides)
    workdir = args.workdir or Path(f"runs/demo-{args.model}")
    print_scores(demo.run_demo(config, workdir), subject="unseen scenes")


def run_config(args: Namespace) -> None:
    """Runs `sgf config`."""
    fields = describe_fields(load_config(args.config, args.overrides))
    if args.json:
        print(json.dumps({field.name: {"value": field.value, "description": field.description} for field in fields}))
    else:
        print_config(fields)


def run_train(args: Namespace) -> None:
    """Runs `sgf train`."""
    api.train(args.config, data=args.data, workdir=args.workdir, init=args.init, overrides=args.overrides)


def run_eval(args: Namespace) -> None:
    """Runs `sgf eval`."""
    scores = api.evaluate(
        args.run,
        data=args.data,
        split=args.split,
        protocol=args.protocol,
        groups=args.groups,
        tile=args.tile,
        overrides=args.overrides,
    )
    if args.json:
        print(json.dumps(scores.as_json()))
    else:
        print_scores(scores, subject=f"the {args.split} split")


def run_score(args: Namespace) -> None:
    """Runs `sgf score`."""
    scores = api.score(
        args.detections,
        data=args.data,
        split=args.split,
        protocol=args.protocol,
        groups=args.groups,
        overrides=args.overrides,
    )
    if args.json:
        print(json.dumps(scores.as_json()))
    else:
        print_scores(scores, subject=f"the {args.split} split" if args.split else "these images")


def run_inspect(args: Namespace) -> None:
    """Runs `sgf inspect`."""
    inspection = api.inspect(args.data, out=args.out, overrides=args.overrides)
    if args.json:
        print(json.dumps(inspection.as_json()))
    else:
        print_inspection(inspection)


def run_prepare(args: Namespace) -> None:
    """Runs `sgf prepare`."""
    api.prepare(args.data, out=args.out, overrides=args.overrides)
    logger.info("The records are in %s", args.out)


def run_predict(args: Namespace) -> None:
    """Runs `sgf predict`."""
    summary = api.predict(
        args.run,
        sources=args.sources,
        out=args.out,
        infrared=args.infrared,
        formats=args.formats,
        threshold=args.threshold,
        tile=args.tile,
        pictures=args.pictures,
        explain=args.explain,
        overrides=args.overrides,
    )
    logger.info("%s", summary)


def run_report(args: Namespace) -> None:
    """Runs `sgf report`."""
    report_path = api.report(
        args.runs,
        data=args.data,
        out=args.out,
        split=args.split,
        protocol=args.protocol,
        tile=args.tile,
        overrides=args.overrides,
    )
    print(f"The report is {report_path}")


def run_export(args: Namespace) -> None:
    """Runs `sgf export`."""
    parity_error = api.export(args.run, to=args.to, out=args.out, size=args.size, overrides=args.overrides)
    if args.to == "authors":
        print(f"The state dict is in {args.out}.")
    else:
        print(f"The export is in {args.out}, with {parity_error}.")


def run_info(args: Namespace) -> None:
    """Runs `sgf info`."""
    model_info = api.info(args.config, classes=args.classes, depth=args.depth, size=args.size, overrides=args.overrides)
    if args.json:
        print(json.dumps(model_info.as_json()))
    else:
        print(f"{args.classes} classes at {args.size} x {args.size}; FLOPs = 2 x multiply-adds")
        print_model_info(model_info)


def run_bench(args: Namespace) -> None:
    """Runs `sgf bench`."""
    import jax

    from sgf_jax.benchmark import compile_program, measure_median_milliseconds
    from sgf_jax.distributed.mesh import check_batch_divisible, create_mesh, describe_mesh
    from sgf_jax.ops.backend import use_implementation

    config = load_config(args.config, args.overrides)
    train_batch_size = _BENCH_BATCH_SIZE if config.train.batch_size == AUTO else config.train.batch_size
    train_image_size = _BENCH_IMAGE_SIZE if config.train.image_size == AUTO else config.train.image_size
    batch_size = args.batch or (1 if args.mode == "infer" else train_batch_size)
    image_size = args.size or train_image_size
    mesh = create_mesh(jax.local_devices()[:1] if batch_size == 1 else None)
    check_batch_divisible(batch_size, mesh, flag="--batch")
    with use_implementation(args.operators):
        program = compile_program(config, mode=args.mode, mesh=mesh, batch_size=batch_size, size=image_size)
        (milliseconds,) = measure_median_milliseconds(program.run)

    if args.json:
        result = {
            "milliseconds": milliseconds,
            "compile_seconds": program.compile_seconds,
            "device": describe_mesh(mesh),
            "mode": args.mode,
            "batch": batch_size,
            "size": image_size,
        }
        print(json.dumps(result))
    else:
        images_per_second = 1000 * batch_size / milliseconds
        print(
            f"{args.mode}, batch {batch_size} at {image_size} x {image_size} on {describe_mesh(mesh)}: "
            f"{milliseconds:.1f} ms, {images_per_second:.1f} images/s; compiled in {program.compile_seconds:.1f} s"
        )
