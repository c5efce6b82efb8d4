"""The table of networks. To add one, write its config file in configs/, and the three parts that its row names."""

from typing import NamedTuple

from sgf_jax.schema.experiment import ExperimentConfig, SFFNetExperimentConfig, SGFNetExperimentConfig


class NetworkEntry(NamedTuple):
    """A network's parts. Functions are named as `module:function`, so that reading a config imports no JAX.

    Attributes:
        config_class: The subclass of `ExperimentConfig` whose tag is the network's name.
        builder: Takes the config and the number of classes, and returns a `DetectionModel`.
        exporter: Takes the `model` section, and returns the settings from which an export builds the PyTorch module.
    """

    config_class: type[ExperimentConfig]
    builder: str
    exporter: str


NETWORKS = {
    "sffnet": NetworkEntry(
        config_class=SFFNetExperimentConfig,
        builder="sgf_jax.models.sffnet.network:build_sffnet",
        exporter="sgf_jax.exports.settings:describe_sffnet",
    ),
    "sgfnet": NetworkEntry(
        config_class=SGFNetExperimentConfig,
        builder="sgf_jax.models.sgfnet.network:build_sgfnet",
        exporter="sgf_jax.exports.settings:describe_sgfnet",
    ),
}
