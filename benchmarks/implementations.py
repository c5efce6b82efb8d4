"""Times a network with the plain and with the tuned operator implementations, interleaved in one process.

python -m benchmarks.implementations --config=sffnet:n --mode train --batch 8
"""

import argparse
from typing import TYPE_CHECKING

from sgf_jax.cli.process import configure_process
from sgf_jax.schema.experiment import ExperimentConfig
from sgf_jax.schema.loading import load_config

if TYPE_CHECKING:
    from sgf_jax.benchmark import Mode

_MEASUREMENT_SECONDS = 10


def compare_implementations(
    config: ExperimentConfig, mode: "Mode", *, batch_size: int, image_size: int
) -> dict[str, float]:
    """Returns each implementation's time and scratch memory on one device, and the ratio of the times."""
    # JAX is imported late, because `configure_process` must run first.
    import jax

    from sgf_jax.benchmark import compile_program, measure_median_milliseconds
    from sgf_jax.distributed.mesh import create_mesh
    from sgf_jax.ops.backend import use_implementation

    mesh = create_mesh(jax.local_devices()[:1])
    with use_implementation("plain"):
        plain_program = compile_program(config, mode, mesh, batch_size, image_size)
    with use_implementation("tuned"):
        tuned_program = compile_program(config, mode, mesh, batch_size, image_size)
    plain_milliseconds, tuned_milliseconds = measure_median_milliseconds(
        plain_program.run, tuned_program.run, seconds=_MEASUREMENT_SECONDS
    )
    return {
        "plain_over_tuned": plain_milliseconds / tuned_milliseconds,
        "plain_milliseconds": plain_milliseconds,
        "plain_scratch_gigabytes": plain_program.scratch_bytes / 1e9,
        "tuned_milliseconds": tuned_milliseconds,
        "tuned_scratch_gigabytes": tuned_program.scratch_bytes / 1e9,
    }


def main() -> None:
    """Parses the command line, and prints one metric per line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="sffnet:n")
    parser.add_argument("--mode", choices=["infer", "train"], default="infer")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--size", type=int, default=640)
    args = parser.parse_args()
    configure_process()
    metrics = compare_implementations(load_config(args.config), args.mode, batch_size=args.batch, image_size=args.size)
    for name, value in metrics.items():
        print(f"{name:26}{value:10.2f}")


if __name__ == "__main__":
    main()
