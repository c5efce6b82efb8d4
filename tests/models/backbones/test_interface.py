"""Every backbone in the table against the contract of `PyramidBackbone`."""

import functools

import jax
import jax.numpy as jnp
import pytest

from sgf_jax.errors import UserError
from sgf_jax.models.backbones.build import BACKBONES, build_backbone
from sgf_jax.models.backbones.interface import BACKBONE_LEVELS
from sgf_jax.schema.fields import list_fields
from sgf_jax.schema.sgfnet import SGFNetConfig
from tests.samples import SGFNET


def build_named_backbone(backbone_name):
    return build_backbone(SGFNET.load_config(model__backbone=backbone_name).model, name="backbone")


def test_table_has_a_row_for_each_config_choice():
    assert set(BACKBONES) == set(list_fields(SGFNetConfig)["backbone"].choices)


@pytest.mark.parametrize("backbone_name", BACKBONES)
def test_backbone_returns_each_level_at_its_stride_in_the_input_dtype(backbone_name):
    images = jax.ShapeDtypeStruct((2, 64, 96, 3), jnp.bfloat16)
    features, _ = jax.eval_shape(
        functools.partial(build_named_backbone(backbone_name).init_with_output, train=False), jax.random.key(0), images
    )
    assert tuple(features) == BACKBONE_LEVELS
    for level, feature_map in features.items():
        assert feature_map.shape[:3] == (2, 64 // 2**level, 96 // 2**level)
        assert feature_map.dtype == images.dtype


def test_backbone_without_a_loader_rejects_pretrained_weights():
    with pytest.raises(UserError, match="cannot load pretrained weights"):
        build_named_backbone("sffnet").load_pretrained_variables("weights.safetensors", abstract_variables={})
