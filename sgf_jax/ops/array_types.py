"""The array shapes that the operators share. Feature maps are NHWC, and convolution kernels are HWIO."""

from jaxtyping import Array, Float

FeatureMap = Float[Array, "b h w c"]
OutputFeatureMap = Float[Array, "b h_out w_out c_out"]
Kernel = Float[Array, "kh kw c_per_group c_out"]
DepthwiseKernel = Float[Array, "kh kw c"]
ChannelVector = Float[Array, " c"]

CONV_DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")
