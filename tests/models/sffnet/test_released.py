"""The released variant against stored outputs, gradients and parameter counts of the authors' implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from sgf_jax.models.anchors import AnchorGrid
from sgf_jax.models.build import build_model
from sgf_jax.models.detection_model import get_abstract_variables
from sgf_jax.models.explanation import capture_intermediates, get_module_output
from sgf_jax.models.sffnet.head import Head
from sgf_jax.ops.backend import use_implementation
from sgf_jax.runs.authors_layout import convert_from_state_dict, convert_to_state_dict
from sgf_jax.schema.loading import load_config
from sgf_jax.schema.sffnet import BINS, STRIDES
from sgf_jax.structures import ImageSize
from tests.marks import mark_slow

NUM_CLASSES = 10
# Trainable parameters by scale: with both heads, and with the one-to-one head alone.
PARAMETER_COUNTS = {
    "n": (1_995_258, 1_729_308),
    "s": (6_620_266, 6_163_084),
    "m": (14_425_218, 13_727_652),
    "b": (19_786_514, 18_799_412),
    "l": (24_776_282, 23_789_180),
    "x": (38_587_146, 37_057_644),
}
# Module paths by their key in the reference file, which has those layers' outputs for the first image only.
LAYER_PATHS = {
    "layer2": ("backbone", "c2"),
    "layer4": ("backbone", "c3"),
    "layer10": ("backbone", "psa"),
    "layer20": ("neck", "ldconv"),
    "layer22": ("neck", "wpm"),
    "layer23": ("neck", "p3"),
    "layer26": ("neck", "p4"),
    "layer29": ("neck", "p5"),
}


@pytest.mark.parametrize("scale", mark_slow(PARAMETER_COUNTS, except_for=("n",)))
def test_parameter_counts_equal_those_of_the_released_models(scale, run_json_cli):
    info = run_json_cli("info", f"--config=sffnet:{scale},paper")
    assert (info["training_parameters"], info["parameters"]) == PARAMETER_COUNTS[scale]


def concatenate_logits(output):
    batch_size, anchor_count, _ = output.class_logits.shape
    box_logits = output.box_logits.reshape(batch_size, anchor_count, 4 * BINS)
    return jnp.concatenate([box_logits, output.class_logits], axis=-1)


def convert_xyxy_to_cxcywh(boxes):
    top_left, bottom_right = jnp.split(boxes, 2, axis=-1)
    return jnp.concatenate([(top_left + bottom_right) / 2, bottom_right - top_left], axis=-1)


def compute_named_outputs(model, variables, images):
    """Returns the layers' and both heads' outputs in inference mode, by their keys in the reference file."""

    def apply_head(head_name, pyramid):
        head_variables = {collection: tree[head_name] for collection, tree in variables.items()}
        return Head(model.module.config, NUM_CLASSES).apply(head_variables, pyramid, train=False)

    _, intermediates = capture_intermediates(model.module, variables, images)
    outputs = {key: get_module_output(intermediates, *path)[:1] for key, path in LAYER_PATHS.items()}
    # Inference mode runs only one head, so both are applied here.
    pyramid = get_module_output(intermediates, "neck")
    one_to_one_output = apply_head("one_to_one", jax.lax.stop_gradient(pyramid))
    boxes = one_to_one_output.decode_boxes(AnchorGrid(ImageSize.from_shape(images.shape), STRIDES))
    outputs["one2one_logits"] = concatenate_logits(one_to_one_output)
    outputs["one2one_boxes_cxcywh"] = convert_xyxy_to_cxcywh(boxes)
    outputs["one2many_logits"] = concatenate_logits(apply_head("one_to_many", pyramid))
    return outputs


@pytest.mark.parametrize("implementation", ["tuned", pytest.param("plain", marks=pytest.mark.slow)])
def test_outputs_and_gradient_norms_match_the_reference(implementation, shared):
    reference = np.load(shared / "reference/sffnet_n_released.npz")
    state_dict = safetensors.numpy.load_file(shared / "reference/sffnet_n_released.safetensors")
    model = build_model(load_config("sffnet:n,paper"), NUM_CLASSES)
    variables = convert_from_state_dict(state_dict, get_abstract_variables(model), source="the reference")

    def compute_objective(params):
        outputs = compute_named_outputs(model, variables | {"params": params}, reference["images"])
        return jnp.mean(outputs["one2one_logits"] ** 2) + jnp.mean(outputs["one2many_logits"] ** 2), outputs

    with use_implementation(implementation):
        gradients, outputs = jax.jit(jax.grad(compute_objective, has_aux=True))(variables["params"])

    relative_errors = {}
    for key, actual in outputs.items():
        expected = reference[key]
        relative_errors[key] = np.abs(actual - expected).max() / np.abs(expected).max()
    assert len(relative_errors) == 11
    max_output_error = max(relative_errors.values())
    assert max_output_error < 1e-4, relative_errors

    named_gradients = convert_to_state_dict({"params": gradients})
    gradient_norms = np.array([np.linalg.norm(named_gradients[name]) for name in reference["gradient_names"]])
    max_norm_error = np.abs(gradient_norms / reference["gradient_norms"] - 1).max()
    print(f"Largest relative errors: {max_output_error:.2g} in outputs, {max_norm_error:.2g} in gradient norms")
    np.testing.assert_allclose(gradient_norms, reference["gradient_norms"], rtol=1e-3)
