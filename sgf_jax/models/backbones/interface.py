"""The interface that every backbone implements: images to feature maps by pyramid level."""

import flax.linen as nn
from jaxtyping import Array, Float

from sgf_jax.errors import UserError
from sgf_jax.models.detection_model import Variables

Images = Float[Array, "b h w 3"]
FeaturePyramid = dict[int, Float[Array, "b _h _w _c"]]  # by level, in ascending order; level k has stride 2 ** k

BACKBONE_LEVELS = (2, 3, 4, 5)  # C2 to C5, at strides 4 to 32


class PyramidBackbone(nn.Module):
    """The base class of backbones.

    A subclass implements `__call__`, and `load_pretrained_variables` if it has pretrained weights. It does not declare
    its output channels, because Flax infers the neck's input widths from the arrays.
    """

    def __call__(self, images: Images, *, train: bool) -> FeaturePyramid:
        """Computes the feature maps. Subclasses must override this method and keep its contract.

        Args:
            images: RGB values from 0 to 1, in the dtype to compute in. The height and width are multiples of 32. Any
                further normalization is the backbone's job. Infrared images arrive repeated to three channels.
            train: Whether BatchNorm uses and updates the batch's statistics.

        Returns:
            A dict from each level in `BACKBONE_LEVELS` to an NHWC map in the dtype of `images`. Level k has the shape
            (b, h / 2 ** k, w / 2 ** k, c), with any number of channels c. For example, ResNet-18 maps a batch of shape
            (1, 64, 96, 3) to `{2: (1, 16, 24, 64), 3: (1, 8, 12, 128), 4: (1, 4, 6, 256), 5: (1, 2, 3, 512)}`.
        """
        raise NotImplementedError

    @nn.nowrap
    def load_pretrained_variables(self, source: str, abstract_variables: Variables) -> Variables:
        """Returns the backbone's pretrained variables, with the structure and shapes of `abstract_variables`.

        Args:
            source: The value of `model.backbone_weights`.
            abstract_variables: The backbone's own subtree of each collection, with shapes in place of arrays.

        Raises:
            UserError: If the weights cannot be read or do not match. By default, a backbone supports none.
        """
        raise UserError(
            f"model.backbone_weights is {source!r}, but {type(self).__name__} cannot load pretrained weights. "
            "Set --config.model.backbone_weights=''."
        )
