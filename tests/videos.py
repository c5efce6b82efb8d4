"""Writes small video files for tests."""

import av
import numpy as np


def write_video(path, frames, frame_rate=10, codec="libx264", layout="yuv444p", rotation=0, options=None):
    """Encodes `frames`, which are uint8 RGB or 2-D uint16 arrays, and returns `path`.

    `rate` is in frames per second, `layout` is FFmpeg's pixel format, `rotation` is the display rotation in degrees,
    and `options` are the container's options.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    codec_options = {"crf": "0", "preset": "ultrafast"} if codec == "libx264" else {}
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream(codec, frame_rate, codec_options)
        stream.codec_context.pix_fmt = layout
        if rotation:
            stream.set_display_rotation(rotation)
        for frame_index, pixels in enumerate(frames):
            if frame_index == 0:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            input_format = "rgb24" if pixels.ndim == 3 else "gray16le"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, input_format)))
        container.mux(stream.encode())
    return path


def generate_gray_frames(count, size=(48, 64), step=8):
    """Yields uniform frames of `size` (height, width), whose gray level is `step` times the frame index."""
    for frame_index in range(count):
        yield np.full((*size, 3), step * frame_index % 256, np.uint8)
